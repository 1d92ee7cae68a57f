import { parseInstant } from '../core/instant.ts';
import { LIMITS } from '../core/limits.ts';
import { invalid, refuseUnknown } from './errors.ts';
import type { MessageOptions } from './types.ts';

// The server checks one request at a time, and a long batch takes several, so the client checks every message first.
// These are the rules of the library's schema, which the client cannot load. A test holds the two together.

type Rule = [holds: (value: unknown) => boolean, expected: string];

const utf8 = new TextEncoder();

const RULES: Record<keyof MessageOptions, Rule> = {
  group: [(value) => isText(value, 1, LIMITS.groupBytes), `Unicode text of 1 to ${LIMITS.groupBytes} bytes`],
  idempotencyKey: [(value) => isText(value, 1, LIMITS.keyBytes), `Unicode text of 1 to ${LIMITS.keyBytes} bytes`],
  priority: [(value) => Number.isInteger(value) && isUpTo(value, 9), 'a whole number from 0 to 9'],
  delayMs: [(value) => isUpTo(value, LIMITS.delayMs), `a number from 0 to ${LIMITS.delayMs}`],
  deliverAt: [
    (value) => value instanceof Date && value.getTime() <= Date.now() + LIMITS.delayMs,
    'a valid date, at most 366 days ahead',
  ],
  attributes: [
    areAttributes,
    `up to ${LIMITS.attributes} strings, under names of 1 to 128 bytes other than "__proto__", and at most ` +
      `${LIMITS.attributeBytes} bytes in all`,
  ],
  contentType: [
    (value) => typeof value === 'string' && /^[!-~][ -~]{0,254}$/.test(value),
    '1 to 255 printable ASCII characters',
  ],
  fanIn: [isFanIn, '{ name, member }, each Unicode text of 1 to 256 bytes'],
};

/** Throws for what any queue would refuse. It gives the options with `deliverAt` as the API takes it. */
export function checkOptions(given: MessageOptions): MessageOptions {
  const options = {
    ...given,
    deliverAt: typeof given.deliverAt === 'string' ? dateOf(given.deliverAt) : given.deliverAt,
  };
  for (const [name, value] of Object.entries(options)) {
    if (!Object.hasOwn(RULES, name)) refuseUnknown({ [name]: value });
    const [holds, expected] = RULES[name as keyof MessageOptions];
    if (value !== undefined && !holds(value))
      throw invalid(`Invalid enqueue option "${name}": it must be ${expected}.`);
  }
  if (options.delayMs !== undefined && options.deliverAt) throw invalid('Give "delayMs" or "deliverAt", not both.');
  return { ...options, deliverAt: options.deliverAt?.toISOString() };
}

function dateOf(text: string): Date {
  const parsed = parseInstant(text);
  if (parsed instanceof Date) return parsed;
  throw invalid(`Invalid enqueue option "deliverAt": ${parsed}`);
}

function isUpTo(value: unknown, max: number): boolean {
  return typeof value === 'number' && value >= 0 && value <= max;
}

/** Half a surrogate pair would not survive UTF-8. */
function isText(value: unknown, minBytes: number, maxBytes: number): boolean {
  if (typeof value !== 'string' || value.length < minBytes || value.length > maxBytes) return false;
  return !/\p{Cs}/u.test(value) && utf8.encode(value).length <= maxBytes;
}

function isRecord(value: unknown): value is Record<string, unknown> {
  return Object.prototype.toString.call(value) === '[object Object]';
}

function areAttributes(value: unknown): boolean {
  if (!isRecord(value)) return false;
  const pairs = Object.entries(value);
  return (
    pairs.length <= LIMITS.attributes &&
    pairs.every(
      ([name, text]) => name !== '__proto__' && isText(name, 1, 128) && isText(text, 0, LIMITS.attributeBytes),
    ) &&
    isText(pairs.flat().join(''), 0, LIMITS.attributeBytes)
  );
}

function isFanIn(value: unknown): boolean {
  if (!isRecord(value)) return false;
  return Object.keys(value).length === 2 && isText(value.name, 1, 256) && isText(value.member, 1, 256);
}
