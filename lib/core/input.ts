import type * as z from 'zod';
import { BucketlineError } from './errors.ts';

/** Checks what a caller gave against a schema, and names the first thing that is wrong with it. */
export function parseInput<T>(schema: z.ZodType<T>, value: unknown, what: string): T {
  const result = schema.safeParse(value);
  if (result.success) return result.data;
  const [issue] = result.error.issues;
  const where = issue?.path.length ? ` ${quote(issue.path.join('.'))}` : '';
  throw new BucketlineError('INVALID_INPUT', `Invalid ${what}${where}: ${issue?.message.slice(0, 500)}`);
}

/** Users' text as it appears in a message: quoted, cut short, and with control characters spelt out. */
export function quote(text: string): string {
  const quoted = JSON.stringify(text.length > 200 ? `${text.slice(0, 200)}…` : text);
  return quoted.replace(/\p{Cc}/gu, (control) => `\\u${control.charCodeAt(0).toString(16).padStart(4, '0')}`);
}
