import { join } from 'node:path';
import type { Command } from 'commander';
import { LOOPBACK, portFor } from '../../../infra/local/server-process.ts';
import type { Connection } from '../../library/connect.ts';
import { withConnection } from '../connection.ts';
import type { Demo } from '../dev/demo.ts';
import { makeDevFolder, SETTINGS_FILE, TOKEN_FILE } from '../dev/folder.ts';
import { claim } from '../dev/ownership.ts';
import { namesStores, USER_ENVIRONMENT } from '../environment.ts';
import { count, examples, note, print, terminalLogger } from '../output.ts';
import { stopRequests } from '../signals.ts';
import { parsePort } from '../values.ts';
import { DEFAULT_PORT } from './serve.ts';

const PORTS_TO_TRY = 100;

export function registerDev(program: Command): void {
  program
    .command('dev')
    .description('Run everything on this machine, with its data in .bucketline/')
    .option(
      '--port <n>',
      `port of the HTTP API; 0 picks any (default: ${DEFAULT_PORT}, or the next free one)`,
      parsePort,
    )
    .option('--demo', 'send a few messages and show them arriving')
    .addHelpText('after', '\nOther commands in this folder, or below it, find it by themselves.')
    .addHelpText('after', examples('dev', 'dev --demo --port 9000'))
    .action(dev);
}

async function dev(flags: { port?: number; demo?: boolean }): Promise<void> {
  const stop = stopRequests();
  stop.gently.addEventListener('abort', () => note('Stopping…'));
  const folder = makeDevFolder(process.cwd());
  await claim(folder);
  if (flags.port) await portFor('The HTTP API', flags.port);
  const ports =
    flags.port === undefined ? Array.from({ length: PORTS_TO_TRY }, (_, n) => DEFAULT_PORT + n) : [flags.port];
  if (namesStores(USER_ENVIRONMENT)) {
    note('Your environment names other stores. This ignores them, but other commands will use them and not find this.');
  }

  note('Starting ZooKeeper and S3…');
  const { withLocalStores } = await import('../dev/stores.ts');
  const serve = async (connection: Connection, demo?: Demo): Promise<void> => {
    const { line } = connection;
    const { runService } = await import('../service.ts');
    const onListening = async (url: string): Promise<void> => {
      await print(...summary(url, folder, (await line.listQueues()).length));
      await demo?.play(url, stop.gently);
      await print(...invitation(url, folder, demo?.queue));
    };
    await runService(connection, { host: LOOPBACK, ports, logger: terminalLogger, stop, onListening });
  };
  await withLocalStores(folder, async () => {
    if (stop.gently.aborted) return;
    const { withDemo } = await import('../dev/demo.ts');
    await withConnection(
      (connection) => (flags.demo ? withDemo(connection.line, (demo) => serve(connection, demo)) : serve(connection)),
      terminalLogger,
    );
  });
  note('Stopped. Your queues are kept for the next start.');
}

function summary(url: string, folder: string, queues: number): string[] {
  return [
    '',
    `bucketline is running at ${url}`,
    '',
    `  Dashboard   ${url}/dashboard (sign in with what is in ${join(folder, TOKEN_FILE)})`,
    `  Data        ${folder} (${count(queues, 'queue')})`,
    `  Your code   node --env-file=${forShell(join(folder, SETTINGS_FILE))} app.js`,
  ];
}

function invitation(url: string, folder: string, demoQueue: string | undefined): string[] {
  // The token is read by the shell, so that it is in no log of this output.
  const curl = `curl -H "Authorization: Bearer $(cat ${forShell(join(folder, TOKEN_FILE))})"`;
  const queue = `${url}/queues/${demoQueue ?? 'hello'}`;
  const send = `${curl} -H 'Content-Type: application/json' -d '{"hello":"world"}' ${queue}/messages`;
  return demoQueue
    ? ['', 'Send one of your own from another terminal, and it shows here. Ctrl-C stops.', '', `  ${send}`, '']
    : [
        '',
        'Make a queue and send it a message from another terminal. Ctrl-C stops.',
        '',
        `  ${curl} -X PUT ${queue}`,
        `  ${send}`,
        '',
      ];
}

function forShell(path: string): string {
  return /^[\w./-]+$/.test(path) ? path : `'${path.replaceAll("'", "'\\''")}'`;
}
