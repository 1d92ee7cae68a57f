import { readdirSync, statSync } from 'node:fs';
import { silent } from '../../../lib/core/logger.ts';
import { type Connection, openConnection } from '../../../lib/library/connect.ts';
import { HOLD_MS } from '../../../lib/storage/pairing.ts';
import { recorder } from '../history.ts';
import type { ActorConfig, Controls } from '../plan.ts';
import { seeded } from '../random.ts';
import { type Actor, blockEventLoop, tolerate } from './actor.ts';
import { canceller } from './canceller.ts';
import { longJobs, puller, worker } from './consumers.ts';
import { barrier, fanIn, lock, sequence } from './coordinators.ts';
import { limited } from './limited.ts';
import { operator, recreator, sweeper } from './operator.ts';
import { producer } from './producer.ts';
import { scheduler } from './scheduler.ts';
import { sqs } from './sqs.ts';
import { lowerThresholds } from './thresholds.ts';

// This is one process of a fault run. It carries out its roles until it is killed.

const ROLES = {
  producer,
  worker,
  puller,
  limited,
  operator,
  sweeper,
  longJobs,
  recreator,
  canceller,
  lock,
  sequence,
  barrier,
  fanIn,
  scheduler,
  sqs,
};

const config: ActorConfig = JSON.parse(process.argv[2] as string);
const record = recorder(config.history, config.name);
const draining = new AbortController();
const loadLoops: Promise<void>[] = [];

if (config.lowThresholds) lowerThresholds(record, seeded(config.seed, `thresholds ${config.name}`));

// A run has so many restarts and elections that it would otherwise never delete anything from S3.
const { least } = HOLD_MS;
Object.defineProperty(HOLD_MS, 'least', { get: () => (config.controls.mayBeRestored ? least : 0) });

const TrueDate = Date;
const skewedNow = () => TrueDate.now() + config.controls.skewMs;
globalThis.Date = new Proxy(TrueDate, {
  construct: (_, args) => Reflect.construct(TrueDate, args.length > 0 ? args : [skewedNow()]),
  get: (_, name) => (name === 'now' ? skewedNow : Reflect.get(TrueDate, name)),
});

function gauges() {
  // Buffers are freed in the background after a collection, and a second one waits for that.
  globalThis.gc?.();
  globalThis.gc?.();
  const { heapUsed, arrayBuffers } = process.memoryUsage();
  const sockets = readdirSync('/dev/fd').filter((fd) =>
    statSync(`/dev/fd/${fd}`, { throwIfNoEntry: false })?.isSocket(),
  );
  return { heapBytes: heapUsed + arrayBuffers, sockets: sockets.length };
}

async function stopLoad(): Promise<void> {
  draining.abort();
  await Promise.all(loadLoops);
  process.send?.('stopped');
}

process.on('disconnect', () => process.exit());
process.on('message', (message: Controls | { blockMs: number } | 'measure' | 'stop its load') => {
  if (message === 'measure') process.send?.(gauges());
  else if (message === 'stop its load') void stopLoad();
  else if ('blockMs' in message) blockEventLoop(message.blockMs);
  else Object.assign(config.controls, message);
});

async function start(): Promise<void> {
  const warn = (_: object, message: string) => {
    if (message === 'A checkpoint was left to the sweep') record({ e: 'unsaved' });
  };
  const logger = { ...silent, warn };
  let connection: Connection | undefined;
  while (!connection) connection = await openConnection({ logger }).catch((error) => void tolerate({ record }, error));
  let number = 0;
  const actor: Actor = {
    ...config,
    line: connection.line,
    record,
    random: seeded(config.seed, config.name),
    nextNumber: () => number++,
    draining: draining.signal,
    loadLoops,
  };
  for (const role of config.roles) void ROLES[role](actor, connection);
  process.send?.('started');
}

void start();
