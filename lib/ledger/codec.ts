import { frame, unframe } from '../core/record.ts';
import { emptyLedger, type GroupBacklog, type Ledger, newBacklog, PRIORITIES } from './ledger.ts';

// The ledger is rewritten with every claim and may hold thousands of backlogs, so it is packed: numbers as varints, and
// what a waiting backlog does not need left out. Offsets are stored as distances, which grow with the backlog, not with age.

const STATES = ['ready', 'exhausted', 'blocked'] as const;
const STATE = 0b11;
const TRIED = 1 << 2;
const FAILED = 1 << 3;
const LEASED = 1 << 4;
const PULLED = 1 << 5;
const GAPPED = 1 << 6;
const ISOLATED = 1 << 7;
const PROGRESS = ['failedAttempts', 'finishedAt', 'setbacks', 'firstSetbackAt', 'lastSetbackAt'] as const;
/** More than any backlog takes, or the ledger's own fields. */
const MAX_PART_BYTES = 192;

export function encodeLedger({ token, finished, progress, frontiers, backlogs }: Ledger): Buffer {
  const bytes = Buffer.allocUnsafe((backlogs.length + 1) * MAX_PART_BYTES);
  let at = 0;
  const numbers = (...values: number[]): void => {
    for (let value of values) {
      for (; value >= 128; value = Math.floor(value / 128)) bytes[at++] = (value & 127) | 128;
      bytes[at++] = value;
    }
  };
  const text = (value: string): void => {
    for (let index = 0; index < value.length; index++) bytes[at++] = value.charCodeAt(index);
  };

  numbers(token, finished, ...frontiers, backlogs.length);
  for (const backlog of backlogs) {
    const { first, lease, gap } = backlog;
    const flags = flagsOf(backlog);
    numbers(flags, backlog.group.length * PRIORITIES + backlog.priority);
    text(backlog.group);
    numbers((frontiers[backlog.priority] ?? 0) - first, backlog.last - first, backlog.count);
    if (flags & TRIED) numbers(backlog.attempts, backlog.excused, backlog.suspects, backlog.retryAt);
    if (flags & ISOLATED) numbers(backlog.diedAmong);
    if (gap) numbers(gap.from - first, gap.to - gap.from);
    if (!lease) continue;
    numbers(lease.owner.length);
    text(lease.owner);
    numbers(token - lease.token, lease.count, lease.last - first, lease.since, lease.deadline);
  }
  numbers(...PROGRESS.map((name) => progress[name]));
  return frame(bytes.subarray(0, at));
}

export function decodeLedger(framed: Buffer, what: string): Ledger {
  const bytes = unframe(framed, what);
  let at = 0;
  const number = (): number => {
    for (let value = 0, scale = 1; ; scale *= 128) {
      const byte = bytes.readUInt8(at++);
      value += (byte & 127) * scale;
      if (byte < 128) return value;
    }
  };
  const text = (length: number): string => {
    at += length;
    return bytes.toString('latin1', at - length, at);
  };

  const [token, finished] = [number(), number()];
  const frontiers = Array.from({ length: PRIORITIES }, number);
  const backlogs: GroupBacklog[] = [];
  for (let left = number(); left > 0; left--) {
    const [flags, packed] = [number(), number()];
    const priority = packed % PRIORITIES;
    const backlog = newBacklog(text((packed - priority) / PRIORITIES), priority, (frontiers[priority] ?? 0) - number());
    backlog.last += number();
    backlog.count = number();
    backlog.state = STATES[flags & STATE] ?? 'blocked';
    backlog.failed = (flags & FAILED) !== 0;
    if (flags & TRIED)
      [backlog.attempts, backlog.excused, backlog.suspects, backlog.retryAt] = [number(), number(), number(), number()];
    if (flags & ISOLATED) backlog.diedAmong = number();
    if (flags & GAPPED) {
      const from = backlog.first + number();
      backlog.gap = { from, to: from + number() };
    }
    if (flags & LEASED) {
      backlog.lease = {
        owner: text(number()),
        token: token - number(),
        count: number(),
        last: backlog.first + number(),
        since: number(),
        deadline: number(),
        pulled: (flags & PULLED) !== 0,
      };
    }
    backlogs.push(backlog);
  }
  // A ledger of format 1 ends here.
  const { progress } = emptyLedger();
  if (at < bytes.length) for (const name of PROGRESS) progress[name] = number();
  return { token, finished, progress, frontiers, backlogs };
}

function flagsOf({ state, attempts, excused, suspects, diedAmong, retryAt, failed, lease, gap }: GroupBacklog): number {
  return (
    STATES.indexOf(state) |
    (attempts + excused + suspects + retryAt > 0 ? TRIED : 0) |
    (failed ? FAILED : 0) |
    (lease ? LEASED : 0) |
    (lease?.pulled ? PULLED : 0) |
    (gap ? GAPPED : 0) |
    (diedAmong > 0 ? ISOLATED : 0)
  );
}
