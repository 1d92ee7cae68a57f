import { randomUUID } from 'node:crypto';
import { within } from '../core/deadline.ts';
import { encodeRecord } from '../core/record.ts';
import type { Stores } from '../storage/stores.ts';
import { createIfMissing, readRecord, retryOnConflict } from '../zookeeper/records.ts';

export const DRAIN_PATH = '/drain';
export const DUTY_PATH = `${DRAIN_PATH}/duty`;

/**
 * Says which run of the drain function is serving the targets, so that others need not start. It only saves money:
 * order and ownership rest on the ledger, however many runs overlap.
 */
export class LeaderLock {
  readonly #stores: Stores;
  readonly #run = randomUUID();

  constructor(stores: Stores) {
    this.#stores = stores;
  }

  async holder(): Promise<'this run' | 'another run' | undefined> {
    const { zookeeper, timeoutMs } = this.#stores;
    const duty = await readRecord<{ run: string }>(zookeeper, DUTY_PATH, within(timeoutMs));
    return duty && (duty.value.run === this.#run ? 'this run' : 'another run');
  }

  /** Takes the duty if it is free, and tells whether this run has it. */
  take(): Promise<boolean> {
    const { zookeeper, timeoutMs } = this.#stores;
    const deadline = within(timeoutMs);
    return retryOnConflict('put a drain on duty', deadline, async () => {
      const holder = await this.holder();
      if (holder) return holder === 'this run';
      await createIfMissing(zookeeper, DRAIN_PATH, deadline);
      const data = encodeRecord({ run: this.#run });
      await zookeeper.commit([{ op: 'create', path: DUTY_PATH, data, ephemeral: true }], deadline);
      return undefined;
    });
  }

  async release(): Promise<void> {
    const { zookeeper, timeoutMs } = this.#stores;
    const deadline = within(timeoutMs);
    while ((await this.holder()) === 'this run') await zookeeper.commit([{ op: 'delete', path: DUTY_PATH }], deadline);
  }
}
