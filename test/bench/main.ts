import { writeFileSync } from 'node:fs';
import { Command, Option } from 'commander';
import { Bench } from './bench.ts';
import { backlog } from './cases/backlog.ts';
import { distantLone, distantRates, distantSteady, slowS3 } from './cases/distant.ts';
import { batched, coldDrain, parallel, singles, strict } from './cases/drain.ts';
import { batches, concurrent, latency, serial } from './cases/enqueue.ts';
import { blockedGroups, deadLetters, retention, retryingGroups } from './cases/failures.ts';
import { fleet, pullers } from './cases/fleet.ts';
import { emptyLease, idleQueues } from './cases/idle.ts';
import { clientKeys, keys } from './cases/keys.ts';
import { checkpoints, recovery } from './cases/recovery.ts';
import { catchingUp, manyQueues } from './cases/rereads.ts';
import { barrier, coldStart, http, mainJob } from './cases/service.ts';
import { sqs } from './cases/sqs.ts';
import { singleTimers, timerBurst, timers, timerWriters } from './cases/timers.ts';
import { chartOf, markdownOf } from './report.ts';
import { Servers } from './servers.ts';

const SPEED = {
  mainJob,
  concurrent,
  batches,
  parallel,
  coldDrain,
  strict,
  singles,
  serial,
  latency,
  batched,
  http,
  sqs,
  slowS3,
  distantSteady,
  distantLone,
  distantRates,
  fleet,
  pullers,
  barrier,
  coldStart,
  backlog,
};

/** These take long at their full sizes, so they run only when they are named. `scale` names them all. */
const SCALE = {
  emptyLease,
  timerBurst,
  timerWriters,
  manyQueues,
  catchingUp,
  retention,
  clientKeys,
  idleQueues,
  checkpoints,
  recovery,
  blockedGroups,
  retryingGroups,
  deadLetters,
  singleTimers,
  timers,
  keys,
};
const CASES = { ...SCALE, ...SPEED };

const options = new Command('npm run bench --')
  .addOption(new Option('--only <cases...>', 'the cases to run').choices([...Object.keys(CASES), 'scale']))
  .addOption(
    new Option('--sizes <sizes...>', 'of the cases about scale').choices(['tenth', 'full']).default(['tenth', 'full']),
  )
  .option('--rounds <n>', 'samples of each contender, after one to warm up', Number, 5)
  .option('--tiny', 'a quick pass that only shows that the benchmark works')
  .option('--chart <file>', 'where to write the chart of drain rate against backlog, as SVG')
  .parse()
  .opts();

const servers = new Servers();
const bench = new Bench(servers, options);
try {
  await servers.start();
  await bench.connect();
  const names = options.only?.flatMap((name) => (name === 'scale' ? Object.keys(SCALE) : name)) ?? Object.keys(SPEED);
  for (const name of names) {
    await CASES[name](bench);
    // The last case's queues go with the servers' folder, which is quicker.
    if (name !== names.at(-1)) await bench.removeQueues();
  }
  console.log(markdownOf(bench.rows));
  if (options.chart && bench.chart) writeFileSync(options.chart, chartOf(bench.chart));
} catch (error) {
  console.error(error);
  process.exitCode = 1;
}
await servers.stop();
// The peers' clients would go on trying to reach their servers.
process.exit();
