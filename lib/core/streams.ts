import { BucketlineError } from './errors.ts';

// The edge client shares this file, so it imports nothing of Node's.

const SPENT = Symbol.for('bucketline.spentStream');

/** The fields that are used here of a Node stream. */
interface NodeStream {
  on(event: 'error', listener: () => void): unknown;
  push(chunk: unknown, encoding?: string): boolean;
}

/** The fields that are used here of what Node keeps for a web stream and for its controller. */
interface WebState {
  controller?: object;
  queue?: unknown;
}

export function isStream(body: unknown): body is AsyncIterable<unknown> {
  return typeof body === 'object' && body !== null && Symbol.asyncIterator in body;
}

/** Throws for a stream that has come here before. Read a second time, it would give what is left of it and seem whole. */
export function markAsRead(stream: object): void {
  if (SPENT in stream) {
    throw new BucketlineError('INVALID_INPUT', "The body's stream has been read already. Open it again.");
  }
  Reflect.defineProperty(stream, SPENT, { value: true });
}

/**
 * Makes a stream safe to leave waiting. Streams read ahead, so a source that fills one buffer again and again would
 * overwrite the chunks that wait in the stream. Each chunk is therefore copied as the source hands it over.
 */
export function guard(stream: object): void {
  if (isNodeStream(stream)) {
    // A stream that fails before it is read would end the process. Reading it throws the same error.
    stream.on('error', () => {});
    const push = stream.push.bind(stream);
    stream.push = (chunk, encoding) => push(copyOf(chunk), encoding);
    return;
  }
  // A web stream overwrites a chunk before any reader sees it, so only its controller can copy the chunk in time.
  const { controller } = stateOf(stream);
  if (!controller || !(controller instanceof ReadableStreamDefaultController)) return;
  const enqueue = controller.enqueue.bind(controller);
  controller.enqueue = (chunk) => enqueue(copyOf(chunk));
  const { queue } = stateOf(controller);
  if (Array.isArray(queue)) for (const item of queue) item.value = copyOf(item.value);
}

function isNodeStream(stream: object): stream is NodeStream {
  return 'readableLength' in stream && 'push' in stream && 'on' in stream;
}

/** No standard gives a web stream's controller. This finds Node's, and gives nothing in other runtimes. */
function stateOf(object: object): WebState {
  const key = Object.getOwnPropertySymbols(object).find(({ description }) => description === 'kState');
  return (key && Reflect.get(object, key)) ?? {};
}

function copyOf(chunk: unknown): unknown {
  // The `slice` of a Node Buffer does not copy.
  return chunk instanceof Uint8Array ? Uint8Array.prototype.slice.call(chunk) : chunk;
}
