import { HOUR_MS } from '../core/limits.ts';
import { padded } from './layout.ts';

/** Past this, names run on into the next hour, so that no hour's znode grows wide. */
const PARTS_PER_HOUR = 3000;

/** The record of a bucket. Its day and its hour have one too, with only `offset`, to search by. */
export interface Bucket {
  /** The offset of its first message. Offsets number a log's messages from 0, without gaps. */
  offset: number;
  /** What the seal recorded. Only this tells a reader that the bucket has ended. */
  sealed?: { entries: number; messages: number; next: string };
  /** Once folded: the id of the S3 object that holds its entries, and when some of its offsets were stored. */
  folded?: { index: string; times: [offset: number, at: number][] };
  /** A time by which all its messages were finished. */
  finishedAt?: number;
  /** A time by which all were, apart from those of groups that were failing. */
  settledAt?: number;
}

/** A log's one changing record. Each pointer is a bucket's name, and only goes up. */
export interface Head {
  open: string;
  /** The open bucket's `offset`. */
  offset: number;
  /** The watermark: no message before this bucket is kept. */
  first: string;
  /** Before this bucket, znodes and objects are gone too. */
  cleaned: string;
  unfinished: string;
  /** The first bucket without `settledAt`, where that is after `unfinished`. */
  unsettled?: string;
  unfolded: string;
  /** From `first` to `open`. */
  buckets: number;
  /** Entry znodes in sealed buckets. */
  unfoldedEntries: number;
  /** A recovery at that time found that the buckets before `open` had no upload to deliver. */
  recovered?: { open: string; at: number };
}

/** `YYYY-MM-DD/HH` in UTC. */
function hourOf(time: number): string {
  return new Date(time).toISOString().slice(0, 13).replace('T', '/');
}

export function bucketStart(name: string): number {
  return Date.parse(`${name.slice(0, 10)}T${name.slice(11, 13)}:00:00Z`);
}

export function firstBucket(now: number): string {
  return `${hourOf(now)}/${padded(0, 6)}`;
}

export function hourIsOver(name: string, now: number): boolean {
  return now >= bucketStart(name) + HOUR_MS;
}

/** Always sorts after `name`, even if the clock went back. */
export function successorOf(name: string, now: number): string {
  if (hourIsOver(name, now)) return firstBucket(now);
  const part = Number(name.slice(14)) + 1;
  return part < PARTS_PER_HOUR ? `${name.slice(0, 14)}${padded(part, 6)}` : firstBucket(bucketStart(name) + HOUR_MS);
}

/** The day, hour and bucket znodes of `name` that `previous` does not already have. */
export function newFolders(name: string, previous = ''): string[] {
  return [name.slice(0, 10), name.slice(0, 13), name].filter((folder) => !previous.startsWith(folder));
}

/**
 * An open bucket counts its messages in the versions of four znodes, so that producers never contend for a total.
 * Each append writes `open` once, which counts its first message, and these as often as the digits of the rest say.
 */
export const WEIGHTS = [1, 10, 100];

export function counterPaths(bucketPath: string): string[] {
  const open = `${bucketPath}/open`;
  return [open, ...WEIGHTS.map((weight) => `${open}/${weight}`)];
}

/** Entries are numbered from 1, because the `open` marker was the bucket's first child. */
export function entryName(number: number): string {
  return `e-${padded(number, 10)}`;
}
