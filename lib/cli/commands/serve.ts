import { join } from 'node:path';
import { type Command, Option } from 'commander';
import { LOOPBACK, portFor } from '../../../infra/local/server-process.ts';
import { onAbort } from '../../core/abort.ts';
import type { Connection } from '../../library/connect.ts';
import type { Demo } from '../service/demo.ts';
import { USER_ENVIRONMENT } from '../shell/child.ts';
import { stopRequests } from '../shell/exit.ts';
import { addCommand, parsePort } from '../shell/flags.ts';
import { count, note, print, terminalLogger, visible } from '../shell/output.ts';
import { findStores, namesStores, withConnection } from '../stores/connection.ts';
import { claim, makeDevFolder, SETTINGS_FILE, TOKEN_FILE } from '../stores/dev-folder.ts';

const DEFAULT_PORT = 8640;
const PORTS_TO_TRY = 100;

interface Flags {
  port: number;
  host: string;
  logLevel: string;
}

export function registerServers(program: Command): void {
  addCommand(
    program,
    'dev',
    'Run everything on this machine, with its data in .bucketline/',
    'dev',
    'dev --demo --port 9000',
  )
    .option(
      '--port <n>',
      `port of the HTTP API; 0 picks any (default: ${DEFAULT_PORT}, or the next free one)`,
      parsePort,
    )
    .option('--demo', 'send a few messages and show them arriving')
    .addHelpText('after', '\nOther commands in this folder, or below it, find it by themselves.')
    .action(dev);

  addCommand(
    program,
    'serve',
    'Run the HTTP API, the dashboard, deliveries and sweeps against your stores',
    'serve --port 8640',
    'serve --host 0.0.0.0 --log-level warn',
  )
    .option('--port <n>', 'port to listen on; 0 picks a free one', parsePort, DEFAULT_PORT)
    .option('--host <address>', 'address to listen on', LOOPBACK)
    .addOption(
      new Option('--log-level <level>', 'the lowest level that is logged')
        .choices(['debug', 'info', 'warn', 'error'])
        .default('info'),
    )
    .addHelpText('after', '\nIt needs BUCKETLINE_ADMIN_TOKEN, and BUCKETLINE_SIGNING_SECRET to deliver.')
    .action(serve);
}

async function serve({ port, host, logLevel }: Flags): Promise<void> {
  await findStores();
  const [{ pino }, { runService }, { adminTokenOf }] = await Promise.all([
    import('pino'),
    import('../service/service.ts'),
    import('../../http/pipeline/access.ts'),
  ]);
  // A weak token is refused before any wait for the stores.
  adminTokenOf(process.env);
  const logger = pino(
    { level: logLevel, formatters: { level: (level) => ({ level }) } },
    // JSON leaves some of a terminal's control characters as they are.
    { write: (entry) => void process.stderr.write(`${visible(entry.trimEnd())}\n`) },
  );
  const onListening = (url: string): Promise<unknown> => print(`Listening on ${url}`);
  // Node takes an empty host for every address.
  const options = { host: host.trim() || LOOPBACK, ports: [port], logger, onListening };
  await withConnection((connection) => runService(connection, { ...options, stop: stopRequests() }), logger);
}

async function dev(flags: { port?: number; demo?: boolean }): Promise<void> {
  const stop = stopRequests();
  onAbort(stop.gently, () => note('Stopping…'));
  const folder = makeDevFolder(process.cwd());
  await claim(folder);
  if (flags.port) await portFor('The HTTP API', flags.port);
  const ports =
    flags.port === undefined ? Array.from({ length: PORTS_TO_TRY }, (_, n) => DEFAULT_PORT + n) : [flags.port];
  if (namesStores(USER_ENVIRONMENT)) {
    note('Your environment names other stores. This ignores them, but other commands will use them and not find this.');
  }

  note('Starting ZooKeeper and S3…');
  const { withLocalStores } = await import('../stores/local.ts');
  const serve = async (connection: Connection, demo?: Demo): Promise<void> => {
    const { line } = connection;
    const { runService } = await import('../service/service.ts');
    const onListening = async (url: string): Promise<void> => {
      await print(...summary(url, folder, (await line.listQueues()).length));
      await demo?.play(url, stop.gently);
      await print(...invitation(url, folder, demo?.queue));
    };
    await runService(connection, { host: LOOPBACK, ports, logger: terminalLogger, stop, onListening });
  };
  await withLocalStores(folder, async () => {
    if (stop.gently.aborted) return;
    const { withDemo } = await import('../service/demo.ts');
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
  const [what, ...commands] = demoQueue
    ? ['Send one of your own from another terminal, and it shows here.', send]
    : ['Make a queue and send it a message from another terminal.', `${curl} -X PUT ${queue}`, send];
  return ['', `${what} Ctrl-C stops.`, '', ...commands.map((command) => `  ${command}`), ''];
}

function forShell(path: string): string {
  return /^[\w./-]+$/.test(path) ? path : `'${path.replaceAll("'", "'\\''")}'`;
}
