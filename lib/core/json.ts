// The edge client shares this file, so it imports nothing.

const KEPT_KINDS = new Set(['Object', 'Array', 'String', 'Number', 'Boolean']);
const PATH_CHARS = 200;
const PLAIN_DEPTH = 32;

/**
 * `JSON.stringify`, except that it throws where JSON would quietly lose something, and says where. A value with its own
 * `toJSON` is judged by what that gives, and a property that is `undefined` is left out. Past `maxValues` values it stops
 * looking, and gives a text that is incomplete but longer than that.
 */
export function stringifyLossless(root: unknown, maxValues = Infinity): string | undefined {
  // A replacer makes `JSON.stringify` several times slower, and most values need none.
  if (maxValues === Infinity && isPlain(root, PLAIN_DEPTH)) return JSON.stringify(root);
  // These are the objects from the root down to the one being written, each with its name in the one before it.
  const ancestors: { object: unknown; name: string }[] = [];
  let values = 0;
  return JSON.stringify(root, function (this: Record<string, unknown>, name: string, value: unknown) {
    if (value !== undefined && values++ > maxValues) return undefined;
    const loss = lossOf(this[name], value, Array.isArray(this));
    if (!loss && typeof value !== 'object') return value;
    while (ancestors.length > 0 && ancestors.at(-1)?.object !== this) ancestors.pop();
    if (loss) {
      const steps = [...ancestors, { name }].slice(1).map((step, depth) => {
        return Array.isArray(ancestors[depth]?.object) ? `[${step.name}]` : `${depth > 0 ? '.' : ''}${step.name}`;
      });
      const place = steps.length > 0 ? ` at ${JSON.stringify(steps.join('').slice(0, PATH_CHARS))}` : '';
      throw new Error(`it holds ${loss}${place}`);
    }
    ancestors.push({ object: value, name });
    return value;
  });
}

/** Says whether a value is built only of what JSON has itself, and is at most `depth` levels deep. */
function isPlain(value: unknown, depth: number): boolean {
  if (value === null || typeof value === 'string' || typeof value === 'boolean' || Number.isFinite(value)) return true;
  if (typeof value !== 'object' || depth === 0 || 'toJSON' in value || Symbol.toStringTag in value) return false;
  const items = Object.values(value);
  if (Array.isArray(value)) {
    // A hole and a named property together would leave the count right.
    if (items.length !== value.length || value.includes(undefined)) return false;
  } else if (Object.getPrototypeOf(value) !== Object.prototype) return false;
  return items.every((item) => item === undefined || isPlain(item, depth - 1));
}

/** Describes a value that JSON would spoil. `value` is what the `toJSON` of `given` returned, or else `given` itself. */
function lossOf(given: unknown, value: unknown, inArray: boolean): string | undefined {
  if (ArrayBuffer.isView(given)) return `bytes of type ${kindOf(given)}`;
  if (typeof value === 'string' || typeof value === 'boolean' || Number.isFinite(value)) return undefined;
  if (value === undefined) return inArray ? 'undefined' : undefined;
  if (value === null) return kindOf(given) === 'Date' ? 'an invalid Date' : undefined;
  const kind = kindOf(value);
  if (kind === 'Number' && !Number.isFinite(Number(value))) return String(value);
  if (Array.isArray(value) && Object.keys(value).length > value.length) return 'an array with named properties';
  return KEPT_KINDS.has(kind) ? undefined : `a value of type ${kind}`;
}

function kindOf(value: unknown): string {
  return Object.prototype.toString.call(value).slice('[object '.length, -1);
}
