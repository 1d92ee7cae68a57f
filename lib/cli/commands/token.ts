import type { Command } from 'commander';
import { withConnection } from '../connection.ts';
import { formatDate } from '../dates.ts';
import { printListing } from '../listings.ts';
import { examples, note, report } from '../output.ts';
import { parseList } from '../values.ts';

const CREATE_EXAMPLE = 'token create --scopes enqueue,read --queues orders';

export function registerToken(program: Command): void {
  const token = program
    .command('token')
    .description('Make, list and revoke tokens for the HTTP API')
    .addHelpText('after', examples(CREATE_EXAMPLE, 'token list', 'token revoke "$id"'));

  token
    .command('create')
    .description('Make a token and print it, this once')
    .requiredOption('--scopes <list>', 'any of enqueue, consume and read', parseList)
    .option('--queues <list>', 'the queues that it may use (default: all)', parseList)
    .option('--json', 'print JSON')
    .addHelpText('after', examples(CREATE_EXAMPLE))
    .action((flags: { scopes: string[]; queues?: string[]; json?: boolean }) =>
      withConnection(async ({ stores }) => {
        const { createToken } = await import('../../http/pipeline/tokens.ts');
        const scopes = flags.scopes.map((scope) => scope.toLowerCase());
        const made = await createToken(stores, { scopes, queues: flags.queues });
        if (!flags.json) note(`Made token ${made.id}. Only its hash is stored, so keep it now:`);
        await report(flags, made, made.token);
      }),
    );

  token
    .command('list')
    .description('List the tokens, without their secrets')
    .option('--json', 'print JSON')
    .addHelpText('after', examples('token list'))
    .action((flags: { json?: boolean }) =>
      withConnection(async ({ stores }) => {
        const { listTokens } = await import('../../http/pipeline/tokens.ts');
        await printListing(await listTokens(stores), flags, {
          none: `There are no tokens. Make one with: bucketline ${CREATE_EXAMPLE}`,
          json: (info) => info,
          row: ({ id, scopes, queues, createdAt }) => ({
            id,
            scopes: scopes.join(','),
            queues: queues?.join(',') ?? '(all)',
            created: formatDate(createdAt),
          }),
        });
      }),
    );

  token
    .command('revoke <id>')
    .description('Make a token useless')
    .option('--json', 'print JSON')
    .addHelpText('after', examples('token revoke "$id"'))
    .action((id: string, flags: { json?: boolean }) =>
      withConnection(async ({ stores }) => {
        const { revokeToken } = await import('../../http/pipeline/tokens.ts');
        await revokeToken(stores, id);
        await report(flags, { id, revoked: true }, `Revoked token ${id}.`);
      }),
    );
}
