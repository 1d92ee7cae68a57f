// The edge client shares this file, so it imports nothing.

const KEPT_KINDS = new Set(['Object', 'Array', 'String', 'Number', 'Boolean']);
const PATH_CHARS = 200;

/**
 * `JSON.stringify`, except that it throws where JSON would quietly lose something, and says where. A value with its own
 * `toJSON` is judged by what that gives, and a property that is `undefined` is left out. Past `maxValues` values it stops
 * looking, and gives a text that is incomplete but longer than that.
 */
export function stringifyLossless(root: unknown, maxValues = Infinity): string | undefined {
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
