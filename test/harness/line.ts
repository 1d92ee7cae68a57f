import { randomUUID } from 'node:crypto';
import { onTestFinished, vi } from 'vitest';
import { openConnection } from '../../lib/library/connect.ts';

/** With no shared parent, which a connection with a password would close to the rest if it came first. */
export function testRoot() {
  return `/test-${randomUUID()}`;
}

/** A `Line` that is also its own `Connection`, so that a test can look at the stores behind it. */
export async function openLine(options = {}) {
  const connection = await openConnection(options);
  return Object.assign(connection.line, connection);
}

/** A connection that is closed after the test. It has a root of its own, unless it is given another's. */
export async function testLine(options = {}) {
  const root = options.root ?? testRoot();
  const line = await openLine({ ...options, root });
  onTestFinished(() => line.close({ timeoutMs: 0 }));
  return Object.assign(line, { root });
}

/** Waits for a condition, and gives its value. */
export function until(condition, timeout = 30_000) {
  return vi.waitUntil(condition, { timeout, interval: 10 });
}
