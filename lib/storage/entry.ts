import type { Deadline } from '../core/deadline.ts';
import type { Settings } from '../core/settings.ts';
import type { S3Store } from '../s3/index.ts';
import { groupKey, objectKey } from './layout.ts';
import type { QueueMetadata } from './queue-metadata.ts';
import {
  decodeSegment,
  isIntact,
  lostMessage,
  messageId,
  objectsOf,
  portable,
  type Segment,
  type StoredMessage,
} from './segment.ts';

/** Up to this many messages, an entry names their groups, and a worker can choose among them without S3. */
const LISTED_GROUPS = 32;

/** A small record that points at one segment. */
export interface Entry {
  segment: string;
  /** The messages that count, which leaves out the masked ones. */
  count: number;
  bytes: number;
  /** When it was stored, in ZooKeeper's time. */
  at: number;
  /** The segment itself, in base64, if it is within `inlineBytes`. */
  inline?: string;
  /** The places in the segment of messages that turned out to be duplicates. */
  masked?: number[];
  /** A key for each message that counts, or one for them all. */
  groups?: string[];
  /** The objects that it owns: its messages' large bodies, and those of timers that could not be read. */
  objects?: string[];
  /** Whether some of its messages have had an earlier place in the log. The first release did not record it. */
  again?: boolean;
  /** If it has retries, when the oldest of them first joined the log. */
  joinedAt?: number;
}

export function isInline(segment: Segment, { inlineBytes }: Settings): boolean {
  return segment.bytes.length <= inlineBytes;
}

export function entryFor(segment: Segment, masked: number[], at: number, settings: Settings): Entry {
  const messages = unmasked(segment.messages, masked);
  const objects = [...objectsOf(messages), ...(segment.owns ?? [])];
  const again = messages.filter(({ header }) => header.again);
  const joinedAt = Math.min(...again.map(({ header }) => header.joinedAt ?? Infinity));
  return {
    segment: segment.id,
    count: messages.length,
    bytes: segment.bytes.length,
    at,
    inline: isInline(segment, settings) ? segment.bytes.toString('base64') : undefined,
    masked: masked.length > 0 ? masked : undefined,
    groups: settings.ordering === 'group' ? groupsOf(messages) : undefined,
    objects: objects.length > 0 ? objects : undefined,
    again: again.length > 0,
    joinedAt: joinedAt === Infinity ? undefined : joinedAt,
  };
}

export async function readEntry(entry: Entry, s3: S3Store, key: string, deadline: Deadline): Promise<StoredMessage[]> {
  return messagesOf(entry, await fetchSegment(entry, s3, key, deadline));
}

/** The bytes of an entry's segment, unless S3 has lost them. */
export async function fetchSegment(
  { inline }: Entry,
  s3: S3Store,
  key: string,
  deadline: Deadline,
): Promise<Buffer | undefined> {
  const bytes = inline === undefined ? await s3.get(key, deadline) : Buffer.from(inline, 'base64');
  return bytes && unpooled(bytes);
}

/** The messages that count. If the segment is missing or damaged, each has a stand-in that says so. */
export function messagesOf({ segment, count, masked = [], at }: Entry, bytes: Buffer | undefined): StoredMessage[] {
  try {
    if (bytes) return unmasked(decodeSegment(segment, bytes), masked);
  } catch {
    // This release wrote or could read the entry, so even a segment that claims a newer format is damaged.
  }
  const lost = Array.from({ length: count + masked.length }, (_, index) => lostMessage(messageId(segment, index), at));
  return unmasked(lost, masked);
}

/** A small Buffer is a slice of Node's pool. In the cache it would hold on to 8 KiB, many times what it is counted as. */
function unpooled(bytes: Buffer): Buffer {
  return bytes.length === bytes.buffer.byteLength ? bytes : Buffer.from(new Uint8Array(bytes).buffer);
}

export function unmasked(messages: StoredMessage[], masked: number[]): StoredMessage[] {
  if (masked.length === 0) return messages;
  const places = new Set(masked);
  return messages.filter((_, index) => !places.has(index));
}

function groupsOf(messages: StoredMessage[]): string[] | undefined {
  const groups = messages.flatMap(({ header }) => header.group ?? []);
  if (groups.length < messages.length) return undefined;
  if (groups.every((group) => group === groups[0])) return groups.slice(0, 1).map(groupKey);
  return groups.length <= LISTED_GROUPS ? groups.map(groupKey) : undefined;
}

/** A message that could not be read as it fell due, from its timer's segment if that has been restored since. */
export async function fromOrigin(
  queue: QueueMetadata,
  message: StoredMessage,
  deadline: Deadline,
): Promise<StoredMessage> {
  const { origin, at } = message.header;
  if (!origin) return message;
  const entry = { segment: origin.segment, count: origin.index + 1, bytes: 0, at };
  const found = (await readEntry(entry, queue.stores.s3, objectKey(queue, origin.segment), deadline))[origin.index];
  return found && isIntact(found) ? portable(found, { due: undefined }) : message;
}
