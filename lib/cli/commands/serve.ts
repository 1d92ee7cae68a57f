import { type Command, Option } from 'commander';
import { LOOPBACK } from '../../../infra/local/server-process.ts';
import { withConnection } from '../connection.ts';
import { findStores } from '../environment.ts';
import { examples, print, visible } from '../output.ts';
import { stopRequests } from '../signals.ts';
import { parsePort } from '../values.ts';

export const DEFAULT_PORT = 8640;

interface Flags {
  port: number;
  host: string;
  logLevel: string;
}

export function registerServe(program: Command): void {
  program
    .command('serve')
    .description('Run the HTTP API, the dashboard, deliveries and sweeps against your stores')
    .option('--port <n>', 'port to listen on; 0 picks a free one', parsePort, DEFAULT_PORT)
    .option('--host <address>', 'address to listen on', LOOPBACK)
    .addOption(
      new Option('--log-level <level>', 'the lowest level that is logged')
        .choices(['debug', 'info', 'warn', 'error'])
        .default('info'),
    )
    .addHelpText('after', '\nIt needs BUCKETLINE_ADMIN_TOKEN, and BUCKETLINE_SIGNING_SECRET to deliver.')
    .addHelpText('after', examples('serve --port 8640', 'serve --host 0.0.0.0 --log-level warn'))
    .action(serve);
}

async function serve({ port, host, logLevel }: Flags): Promise<void> {
  await findStores();
  const [{ pino }, { runService }, { adminTokenOf }] = await Promise.all([
    import('pino'),
    import('../service.ts'),
    import('../../http/pipeline/access.ts'),
  ]);
  // Now, and not after waiting for the stores.
  adminTokenOf(process.env);
  const logger = pino(
    { level: logLevel, formatters: { level: (level) => ({ level }) } },
    // JSON leaves some of a terminal's control characters as they are.
    { write: (entry) => void process.stderr.write(`${visible(entry.trimEnd())}\n`) },
  );
  const onListening = (url: string): Promise<void> => print(`Listening on ${url}`);
  // Node takes an empty host for every address.
  const options = { host: host.trim() || LOOPBACK, ports: [port], logger, onListening };
  await withConnection((connection) => runService(connection, { ...options, stop: stopRequests() }), logger);
}
