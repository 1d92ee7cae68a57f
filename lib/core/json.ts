// The edge client shares this file, so it imports nothing.

const KEPT_KINDS = new Set(['Object', 'Array', 'String', 'Number', 'Boolean', 'Null', 'Undefined']);

/**
 * A replacer for `JSON.stringify` that throws where JSON would quietly lose something: it writes `NaN` as `null`, and a
 * `Map`, an `Error` or a `Blob` as `{}`. A value with its own `toJSON`, such as a `Date`, is judged by what that gives.
 */
export function refuseLoss(_name: string, value: unknown): unknown {
  if (typeof value === 'string' || Number.isFinite(value)) return value;
  if (typeof value === 'number') throw new Error(`it holds ${value}`);
  const kind = Object.prototype.toString.call(value).slice('[object '.length, -1);
  if (!KEPT_KINDS.has(kind)) throw new Error(`it holds a value of type ${kind}`);
  return value;
}
