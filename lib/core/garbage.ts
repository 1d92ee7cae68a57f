import { getHeapSpaceStatistics, getHeapStatistics } from 'node:v8';

// On a machine with memory to spare, V8 lets the heap grow to four times what is live, and dead buffers by 64 MiB more.
// Blocks of messages and rows live just long enough to become such garbage, and malloc keeps the pages that they took.

/** Growth is left alone until it passes both of these, so a process with a large heap is seldom made to collect it. */
const GROWTH = { bytes: 28 * 2 ** 20, share: 1 / 3 };
/** V8 starts a collection when buffers have grown by this much. */
const PRESSURE_BYTES = 64 * 2 ** 20;
const LOOK_EVERY_MS = 20;

/** The least that the process has held since it last asked for a collection. */
let lowest = Infinity;
let lookedAt = -Infinity;

/** Asks V8 for an incremental collection if the process has grown by much since the last. It is cheap to call. */
export function limitGarbage(): void {
  const now = performance.now();
  if (now < lookedAt + LOOK_EVERY_MS) return;
  lookedAt = now;
  const held = heldBytes();
  lowest = Math.min(lowest, held);
  if (held - lowest < Math.max(GROWTH.bytes, GROWTH.share * lowest)) return;
  lowest = Infinity;
  // Node has no call for this that needs no flag. The buffer is never written, and so takes addresses but no memory.
  Buffer.allocUnsafeSlow(PRESSURE_BYTES);
}

/** Leaves out the young generation, which is emptied many times a second. */
function heldBytes(): number {
  const { used_heap_size: heap, external_memory: buffers } = getHeapStatistics();
  const young = getHeapSpaceStatistics().find(({ space_name }) => space_name === 'new_space');
  return heap + buffers - (young?.space_used_size ?? 0);
}
