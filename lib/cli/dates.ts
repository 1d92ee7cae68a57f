import { InvalidArgumentError } from 'commander';
import { parseInstant } from '../core/instant.ts';
import { parseDuration } from './values.ts';

/** A moment, which may also be "now", "2h ago" or "in 2h". */
export function parseDate(typed: string): Date {
  const relative = /^\s*(?:in\s+(?<ahead>.*[a-z])|(?<ago>.*[a-z])\s+ago)\s*$/i.exec(typed)?.groups;
  if (relative?.ahead) return new Date(Date.now() + parseDuration(relative.ahead));
  if (relative?.ago) return new Date(Date.now() - parseDuration(relative.ago));
  const moment = /^\s*now\s*$/i.test(typed) ? new Date() : parseInstant(typed);
  if (moment instanceof Date) return moment;
  throw new InvalidArgumentError(`${moment} A time may also be "2h ago" or "in 2h".`);
}

export function formatDate(date: Date): string {
  return date.toISOString().replace(/\.\d+Z$/, 'Z');
}
