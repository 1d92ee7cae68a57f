#!/usr/bin/env node
import { CommanderError } from 'commander';
import { messageOf } from '../core/errors.ts';
import { EXIT, statusOf } from './exit.ts';
import { failureOfOutput, note, print } from './output.ts';
import { createProgram } from './program.ts';

function complain(error: unknown): number {
  // Commander has said what there is to say.
  if (error instanceof CommanderError) return error.exitCode === 0 ? 0 : EXIT.usage;
  note(`bucketline: ${messageOf(error).replace(/\s*\n\s*/g, ' ')}`);
  return statusOf(error);
}

// A reader that has gone is no reason to drop work half-way. `print` keeps the error.
for (const stream of [process.stdout, process.stderr]) stream.on('error', () => {});
process.on('uncaughtException', (error) => process.exit(complain(error)));

try {
  await createProgram().parseAsync();
  await print();
  const failure = failureOfOutput();
  if (failure && failure.code !== 'EPIPE') throw new Error(`Cannot write the output: ${failure.message}`);
} catch (error) {
  process.exitCode = complain(error);
}
// Standard input may still be open, so the process would not end by itself.
process.stdout.write('', () => process.stderr.write('', () => process.exit()));
