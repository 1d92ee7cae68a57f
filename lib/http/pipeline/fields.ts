import * as z from 'zod';
import { HTTP_LIMITS } from '../../core/http-limits.ts';
import { parseInstant } from '../../core/instant.ts';

/** A plus that was not escaped in a query string arrives as a space. */
const LOST_PLUS = /^(\s*\d{4}-[\d-]+[t ]\d\d:[\d:.,]+) {1,2}(?=\d\d(:?\d\d)?\s*$)/i;

export const instant = z
  .string()
  .max(64)
  .meta({
    description: 'With a time zone: ISO 8601, or a date with its month in words.',
    examples: ['2030-01-31T09:00:00Z'],
  })
  .transform((text, context) => {
    const parsed = parseInstant(text.replace(LOST_PLUS, '$1+'));
    if (parsed instanceof Date) return parsed;
    context.addIssue(parsed);
    return z.NEVER;
  });

/** Takes base64 however tools write it: padded or not, in lines or not, in either alphabet. */
export const base64 = z
  .string()
  .meta({ contentEncoding: 'base64' })
  .transform((text, context) => {
    const digits = text.replace(/\s/g, '').replace(/==?$/, '');
    if (digits.length % 4 !== 1 && !/[^\w+/-]/.test(digits)) return Buffer.from(digits, 'base64');
    context.addIssue('is not base64');
    return z.NEVER;
  });

/** A number in a query. `Number` alone would take an empty value for 0. */
export function numeric<T extends z.ZodType>(schema: T): z.ZodType<z.output<T>> {
  return z.preprocess((text) => (/^-?\d+(\.\d+)?$/.test(String(text)) ? Number(text) : text), schema);
}

/** Counts the items of an array or a record before `schema` checks them, so that a huge one is refused quickly. */
export function atMost<T extends z.ZodType>(max: number, schema: T): z.ZodType<z.output<T>> {
  return z.preprocess((value, context) => {
    if (typeof value === 'object' && Object.keys(value ?? {}).length > max)
      context.addIssue(`may hold at most ${max} items`);
    return value;
  }, schema);
}

/** An array that is checked only up to its first bad item. A report on every item could take hundreds of megabytes. */
export function boundedArray<T extends z.ZodType>(item: T, min: number, max: number): z.ZodType<z.output<T>[]> {
  // This describes the items in openapi.json. It is a getter, so that a cold start does not pay for it.
  const described = {
    get items() {
      return { ...z.toJSONSchema(item, { io: 'input' }), $schema: undefined };
    },
  };
  const unchecked = z.array(z.unknown()).min(min).max(max, `may hold at most ${max} items`).meta(described);
  return unchecked.transform((values, context) => {
    const items: z.output<T>[] = [];
    for (const value of values) {
      const result = item.safeParse(value);
      if (!result.success) {
        const [issue] = result.error.issues;
        context.addIssue({ code: 'custom', message: issue?.message, path: [items.length, ...(issue?.path ?? [])] });
        return z.NEVER;
      }
      items.push(result.data);
    }
    return items;
  });
}

/** A route with this as its `body` gets the bytes that were sent, and not parsed JSON. */
export const bytes = z.custom<Buffer>();

export const pageQuery = z.strictObject({
  limit: numeric(z.int().min(1).max(HTTP_LIMITS.pageItems)).default(HTTP_LIMITS.pageItems),
  after: z.string().max(256).optional().describe('The `next` of the page before.'),
});

export const nextCursor = z.string().optional().describe('Pass it as `after` for the next page. The last has none.');

type Page<Field extends string, T> = Record<Field, T[]> & { next?: string };

/** Puts the first `limit` items under `field`. It reads one more, to learn whether another page follows. */
export async function takePage<Field extends string, T>(
  field: Field,
  listing: AsyncIterable<T> | Iterable<T>,
  limit: number,
  cursorOf: (item: T) => string,
): Promise<Page<Field, T>> {
  const items: T[] = [];
  for await (const item of listing) {
    if (items.length === limit) return { [field]: items, next: cursorOf(items.at(-1) as T) } as Page<Field, T>;
    items.push(item);
  }
  return { [field]: items } as Page<Field, T>;
}

/** Sorts items by their cursors and drops those up to `after`, for what the library lists all at once. */
export function sortedAfter<T>(all: T[], after: string | undefined, cursorOf: (item: T) => string): T[] {
  const rest = all.map((item) => ({ item, cursor: cursorOf(item) })).filter(({ cursor }) => cursor > (after ?? ''));
  return rest.sort((a, b) => (a.cursor < b.cursor ? -1 : 1)).map(({ item }) => item);
}
