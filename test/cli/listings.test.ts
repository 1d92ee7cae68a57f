import { randomBytes } from 'node:crypto';
import { expect, test } from 'vitest';
import { testCli } from '../harness/cli.ts';
import { damageObjects } from '../harness/damage.ts';
import { testLine } from '../harness/line.ts';

const LISTINGS = [
  ['peek', 'block'],
  ['blocked', 'block'],
  ['dead-letters', 'dead-letter'],
] as const;

async function exhausted(onExhausted: string, body: unknown) {
  const line = await testLine();
  const name = `listed-${randomBytes(4).toString('hex')}`;
  const queue = await line.createQueue(name, { maxAttempts: 1, onExhausted, inlineBytes: 0 });
  await queue.enqueue(body);
  await queue.drain(function ship() {
    throw new Error('No such customer.');
  });
  return { name, cli: testCli(line) };
}

test.each(LISTINGS)('%s prints no byte of a damaged body', async (command, onExhausted) => {
  const { name, cli } = await exhausted(onExhausted, 'the-real-body');
  await damageObjects(name, 'the-real-body');
  const [json, table] = await Promise.all([cli.json([command, name]), cli.run([command, name])]);
  expect(json).toMatchObject([{ bodyError: expect.any(String) }]);
  expect(Object.keys(json[0]).filter((key) => key.startsWith('body'))).toEqual(['bodyError']);
  expect(table).toMatchObject({ status: 0, stdout: expect.not.stringContaining('the-real') });
});

test.each(LISTINGS.slice(1))('%s --json gives the stack, and the body byte for byte', async (command, onExhausted) => {
  const body = Buffer.from([0xef, 0xbb, 0xbf, 0xe9, 0x00]);
  const { name, cli } = await exhausted(onExhausted, body);
  expect(await cli.json([command, name])).toMatchObject([
    { error: 'No such customer.', stack: expect.stringContaining('at ship'), bodyBase64: body.toString('base64') },
  ]);
});
