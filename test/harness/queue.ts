import { onTestFinished } from 'vitest';
import { within } from '../../lib/core/deadline.ts';
import { LIMITS } from '../../lib/core/limits.ts';
import { proxied, testLine } from './line.ts';

export const MINUTE = 60_000;
export const HOUR = 60 * MINUTE;
export const DAY = 24 * HOUR;

/** The smallest body that gets an object of its own. */
export const large = (fill) => Buffer.alloc(LIMITS.sharedBodyBytes + 1, fill);
export const numbers = (count, from = 0) => Array.from({ length: count }, (_, index) => String(from + index));
export const batchOf = (bodies, options = {}) => bodies.map((body) => ({ body, ...options }));
export const codeOf = (promise) =>
  promise.then(
    () => 'no error',
    (error) => error.code,
  );
export const isAppend = ({ ops }) => ops.some(({ op, path }) => op === 'create' && path.endsWith('/e-'));

/** A queue on a connection of its own. */
export async function plain(settings = {}, options = {}) {
  const line = await testLine(options);
  return { line, queue: await line.createQueue('q', settings) };
}

/** `queue` goes through both proxies, and `direct` is the same queue on a connection that does not. */
export async function proxiedQueue(settings = {}, options = {}) {
  const { line: other, queue: direct } = await plain(settings, { root: options.root });
  const { zk, s3, line, through } = await proxied(other.root, options);
  /** Sets ZooKeeper's clock, as `line` sees it. */
  const travelTo = async (time) => {
    const { zookeeper } = line.stores;
    await zookeeper.ensure('/clock');
    zk.shiftTime(time - Date.now());
    await zookeeper.commit([{ op: 'set', path: '/clock' }]);
  };
  return { zk, s3, line, queue: line.queue('q'), other, direct, through, travelTo };
}

export async function oneByOne(queue, bodies, options = {}) {
  for (const body of bodies) await queue.enqueue(body, options);
}

/** Finishes all that can be claimed now, and gives what `read` makes of each message. */
export async function drained(queue, read = (message) => message.text()) {
  const seen = [];
  await queue.drainBatch(
    async (messages) => {
      for (const message of messages) seen.push(await read(message));
    },
    { maxMessages: 1000 },
  );
  return seen;
}

export async function listed(listing, read = (message) => message.text()) {
  const seen = [];
  for await (const message of listing) seen.push(await read(message));
  return seen;
}

/** Every znode below a path, with its stat. */
export async function znodes(line, path = '/data') {
  const { zookeeper } = line.stores;
  // Long enough for the tens of thousands of reads that a full-size test starts at once.
  const deadline = within(10 * MINUTE);
  const stat = await zookeeper.stat(path, deadline);
  const children = (stat?.numChildren && (await zookeeper.children(path, deadline))) || [];
  const below = await Promise.all(children.map((child) => znodes(line, `${path.replace(/\/$/, '')}/${child}`)));
  return stat ? [{ path, ...stat }, ...below.flat()] : [];
}

export async function pathsOf(line, pattern = /./) {
  return (await znodes(line)).map(({ path }) => path).filter((path) => pattern.test(path));
}

/** The S3 keys of the queues called "q" that the root knows, deleted ones too. */
export async function objectKeys(line, ids = undefined) {
  const { zookeeper, s3: payloads } = line.stores;
  const keys = [];
  for (const id of ids ?? (await zookeeper.children('/data'))) {
    for await (const { objects } of payloads.list(`q/${id}/`)) keys.push(...objects.map(({ key }) => key));
  }
  return keys;
}

/** Changes some constants for the rest of the test. */
export function override(constants, values) {
  const before = { ...constants };
  Object.assign(constants, values);
  onTestFinished(() => void Object.assign(constants, before));
}

export const lowerLimits = (limits) => override(LIMITS, limits);
