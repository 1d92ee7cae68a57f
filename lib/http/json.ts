import { BucketlineError, messageOf } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import { HTTP_LIMITS } from './limits.ts';

/** It drops a byte order mark. */
const utf8 = new TextDecoder('utf-8', { fatal: true });

/** A request's JSON, whatever its Content-Type says. No body at all is an empty object. */
export function parseJson(body: Uint8Array): unknown {
  const text = decode(body);
  if (text.trim() === '') return {};
  assertModest(text);
  // A reviver is slow, so it is used only if the name could be there, spelt out or in escapes.
  const mayHoldProto = text.includes('__proto__') || text.includes('\\u00');
  try {
    return JSON.parse(text, mayHoldProto ? refuseProto : undefined);
  } catch (error) {
    if (error instanceof BucketlineError) throw error;
    throw new BucketlineError('INVALID_INPUT', `The body is not valid JSON: ${quote(messageOf(error))}`);
  }
}

function decode(body: Uint8Array): string {
  try {
    return utf8.decode(body);
  } catch {
    throw new BucketlineError('INVALID_INPUT', 'The body is not UTF-8. Save the JSON as UTF-8, not UTF-16 or Latin-1.');
  }
}

/** Schemas pass over this name in silence, which would lose an attribute. */
export function refuseProto<T>(name: string, value: T): T {
  if (name === '__proto__') throw new BucketlineError('INVALID_INPUT', 'No field may be called "__proto__".');
  return value;
}

/** Measures the text before anything is built from it. */
function assertModest(text: string): void {
  let depth = 0;
  let values = 0;
  let inString = false;
  for (let index = 0; index < text.length; index++) {
    const char = text[index];
    if (char === '"') inString = !inString;
    else if (inString) index += char === '\\' ? 1 : 0;
    else if (char === ']' || char === '}') depth--;
    else if ((char === '[' || char === '{') && ++depth > HTTP_LIMITS.jsonDepth) {
      throw new BucketlineError('INVALID_INPUT', `The JSON is nested more than ${HTTP_LIMITS.jsonDepth} levels deep.`);
    } else if (char === ',' && ++values >= HTTP_LIMITS.jsonValues) {
      throw new BucketlineError('TOO_LARGE', `The JSON holds more than ${HTTP_LIMITS.jsonValues} values. Split it.`);
    }
  }
}
