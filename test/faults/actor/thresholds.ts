import { THROTTLES } from '../../../lib/ledger/group-limits.ts';
import { COPYING } from '../../../lib/ledger/lag.ts';
import { PARKING } from '../../../lib/ledger/parking.ts';
import { LedgerStore } from '../../../lib/ledger/store.ts';
import { Pacing } from '../../../lib/producer/pacing.ts';
import { RECENT_KEYS } from '../../../lib/storage/messages/idempotency-keys.ts';
import { JOURNAL, Table } from '../../../lib/storage/tables/table.ts';
import type { Recorder } from '../history.ts';
import type { Random } from '../random.ts';
import { TABLE_KINDS } from '../table-kinds.ts';

/** Makes a light load fold, merge, park and copy as a heavy one would, and records each time that it does, or overlaps uploads. */
export function lowerThresholds(record: Recorder, random: Random): void {
  // Timers and dead letters last about a second here, which is all the time that two of their runs have to meet.
  const foldAt = { timers: 1, dead: 1, keys: 2, copies: 2, failures: 3, parked: 3, cancelled: 2, progress: 3 };
  for (const [name, kind] of Object.entries(TABLE_KINDS)) Object.assign(kind, { foldAt: foldAt[name], mergeAt: 2 });
  JOURNAL.crowdedFolds = 32;
  Object.assign(RECENT_KEYS, { foldAt: 10, crowdedAt: 200 });
  Object.assign(PARKING, { keptGroups: random.pick([0, 0, 1]), backlogsPerChange: 4 });
  THROTTLES.kept = 0;
  PARKING.keptHolds.withinMs = 0;
  Object.assign(COPYING, { lagBytes: 8192, runBytes: 8192, messagesPerLookUp: 20, messagesPerRun: 500 });

  const note = (what: string) => record({ e: 'reorganized', what });
  const { merge } = Table.prototype;
  Table.prototype.merge = async function (snapshot, runs, signal) {
    const leftOut = await merge.call(this, snapshot, runs, signal);
    const [table, folded] = [this.path.split(/[/.]/).at(-1), runs.filter(({ name }) => !name).length];
    if (leftOut !== undefined && folded < runs.length) note(`${table}TableFolds`);
    if (leftOut !== undefined && folded > 1) note(`${table}TableMerges`);
    return leftOut;
  };

  const { ended } = Pacing.prototype;
  Pacing.prototype.ended = function (round, ...rest) {
    if (round.load > round.bytes) note('overlappingRounds');
    ended.call(this, round, ...rest);
  };

  const { write } = LedgerStore.prototype;
  LedgerStore.prototype.write = async function (before, change, ...rest) {
    const written = await write.call(this, before, change, ...rest);
    if (!('ledger' in written)) return written;
    const [was, is, moves] = [before.ledger, written.ledger, [...change.moved.values()]];
    if (moves.some(({ before, after }) => before.length === 0 && after.length > 0)) note('parkings');
    if (moves.some(({ before }) => before.length > 0)) note('recalls');
    if (is.staleCopies > was.staleCopies) note(is.copiedTo === was.copiedTo ? 'copiesFinished' : 'copyings');
    return written;
  };
}
