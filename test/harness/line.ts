import { randomUUID } from 'node:crypto';
import { onTestFinished, vi } from 'vitest';
import { connect } from '../../lib/index.ts';

/** With no shared parent, which a connection with a password would close to the rest if it came first. */
export function testRoot() {
  return `/test-${randomUUID()}`;
}

/** A connection that is closed after the test. It has a root of its own, unless it is given another's. */
export async function testLine(options = {}) {
  const root = options.root ?? testRoot();
  const line = await connect({ ...options, root });
  onTestFinished(() => line.close({ timeoutMs: 0 }));
  return Object.assign(line, { root });
}

/** Waits for a condition, and gives its value. */
export function until(condition, timeout = 30_000) {
  return vi.waitUntil(condition, { timeout, interval: 10 });
}
