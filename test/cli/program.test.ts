import { readFileSync } from 'node:fs';
import type { Command } from 'commander';
import { buildSync } from 'esbuild';
import { expect, test } from 'vitest';
import { createProgram } from '../../lib/cli/program.ts';
import { messageOptionsSchema } from '../../lib/core/options.ts';
import { settingsSchema } from '../../lib/core/settings.ts';

const withSubcommands = (command: Command): Command[] => [command, ...command.commands.flatMap(withSubcommands)];
const commandsIn = (text: string) => [...text.matchAll(/^(?: {2}\$ )?bucketline (.+)$/gm)].map((match) => match[1]);

function helpOf(command: Command) {
  let help = '';
  command.configureOutput({ writeOut: (text) => (help += text) }).outputHelp();
  return help;
}

/** Parses a line as the command would, and runs nothing. */
function parse(line: string) {
  const program = createProgram();
  for (const command of withSubcommands(program)) if (command.commands.length === 0) command.action(() => {});
  const words = line.replace(/ +[#|<>] .*/, '').match(/"[^"]*"|'[^']*'|\S+/g) ?? [];
  program.parse(
    words.map((word) => word.replace(/^["']|["']$/g, '')),
    { from: 'user' },
  );
}

test('the help of every command has an example, and every example is a valid command', () => {
  for (const command of withSubcommands(createProgram())) {
    const examples = commandsIn(helpOf(command));
    expect(examples, command.name()).not.toEqual([]);
    for (const example of examples) expect(() => parse(example), example).not.toThrow();
  }
});

test('the manual names every command, and its examples are valid', () => {
  const manual = readFileSync('docs/cli.md', 'utf8');
  for (const command of createProgram().commands) expect(manual).toMatch(new RegExp(`\`${command.name()}[ \`]`));
  for (const example of commandsIn(manual)) expect(() => parse(example), example).not.toThrow();
});

test.each([
  ['create', Object.keys(settingsSchema.unwrap().shape)],
  ['enqueue', Object.keys(messageOptionsSchema.shape).map((name) => name.replace('attributes', 'attribute'))],
])('%s has a flag for everything that the library takes', (name, wanted) => {
  const command = createProgram().commands.find((each) => each.name() === name);
  expect(command?.options.map((option) => option.attributeName())).toEqual(expect.arrayContaining(wanted));
});

test('a start loads no heavy package before a command asks for it', () => {
  const { inputs } = buildSync({
    entryPoints: ['lib/cli/main.ts'],
    bundle: true,
    packages: 'external',
    platform: 'node',
    format: 'esm',
    write: false,
    metafile: true,
  }).metafile;
  const loaded = new Set(['lib/cli/main.ts']);
  for (const path of loaded) {
    for (const next of inputs[path]?.imports ?? []) if (next.kind === 'import-statement') loaded.add(next.path);
  }
  const packages = [...loaded].filter((path) => !inputs[path] && !path.startsWith('node:'));
  expect(packages.sort()).toEqual(['commander', 'fastest-levenshtein', 'pretty-ms', 'string-width']);
});
