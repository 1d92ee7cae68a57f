import * as z from 'zod';
import { parseInstant } from '../core/instant.ts';
import { queueNameSchema } from '../core/settings.ts';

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

/** As tools write it: padded or not, in lines or not, in either alphabet. */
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

/** An array whose length is checked before its items, so that a huge one is refused quickly. */
export function boundedArray<T extends z.ZodType>(item: T, min: number, max: number): z.ZodType<z.output<T>[]> {
  return z.preprocess((value, context) => {
    if (Array.isArray(value) && value.length > max) context.addIssue(`may hold at most ${max} items`);
    return value;
  }, z.array(item).min(min).max(max));
}

export const queueParams = z.object({ queue: queueNameSchema });
export const messageParams = queueParams.extend({ id: z.string() });

/** As a route's `body`: whatever was sent, untouched. */
export const bytes = z.custom<Buffer>();
