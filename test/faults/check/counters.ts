import { type Event, RECREATED } from '../history.ts';
import type { Context } from './context.ts';
import { type Hold, Owners } from './owners.ts';

/** Checks that numbers never repeat, and that a call that begins after another has returned gets a greater one. */
class Rising {
  readonly #context: Context;
  readonly #kind: 'lock' | 'sequence';
  readonly #highest = new Map<string, { number: number; call: string }>();
  /** For each call that is under way: the highest when it began, and what has been given out since. */
  readonly #calls = new Map<string, { name: string; by: string; floor?: { number: number; call: string } }>();
  readonly #given = new Map<string, Map<number, string>>();

  constructor(context: Context, kind: 'lock' | 'sequence') {
    this.#context = context;
    this.#kind = kind;
  }

  begin(name: string, call: string, by: string): void {
    this.#calls.set(call, { name, by, floor: this.#highest.get(name) });
  }

  drop(call: string): void {
    this.#calls.delete(call);
  }

  end(name: string, call: string, number: number): void {
    const { floor } = this.#calls.get(call) ?? {};
    const given = this.#given.get(name) ?? new Map<number, string>();
    const other = floor && number <= floor.number ? floor.call : given.get(number);
    if (other) this.#context.report(this.#kind, `${name} gave ${number} again, or after a higher one.`, call, other);
    this.#calls.delete(call);
    this.#given.set(name, given.set(number, call));
    if (number > (this.#highest.get(name)?.number ?? 0)) this.#highest.set(name, { number, call });
    if (given.size % 1024 === 0) this.#forgetOld(name, given);
  }

  /** A number at or below every open call's floor would be caught by that floor. */
  #forgetOld(name: string, given: Map<number, string>): void {
    let lowest = this.#highest.get(name)?.number ?? 0;
    for (const [call, open] of this.#calls) {
      if (this.#context.isGone(open.by)) this.#calls.delete(call);
      else if (open.name === name) lowest = Math.min(lowest, open.floor?.number ?? 0);
    }
    for (const number of given.keys()) if (number <= lowest) given.delete(number);
  }
}

export class Sequences {
  readonly counts = { sequenceNumbers: 0, tokensOfRecreatedQueues: 0 };
  readonly #numbers: Rising;

  constructor(context: Context) {
    this.#numbers = new Rising(context, 'sequence');
  }

  see(event: Event): void {
    if (event.e === 'counting') this.#numbers.begin(event.sequence, event.call, event.by);
    if (event.e === 'gave-up') this.#numbers.drop(event.call);
    if (event.e !== 'counted') return;
    this.counts[event.sequence === RECREATED ? 'tokensOfRecreatedQueues' : 'sequenceNumbers']++;
    this.#numbers.end(event.sequence, event.call, event.number);
  }
}

export class Locks {
  readonly counts = { lockHolders: 0 };
  readonly #tokens: Rising;
  readonly #owners: Owners;
  readonly #held = new Map<string, Hold>();

  constructor(context: Context) {
    this.#tokens = new Rising(context, 'lock');
    this.#owners = new Owners(context, 'lock');
  }

  see(event: Event): void {
    if (event.e === 'locking') this.#tokens.begin(event.lock, event.call, event.by);
    if (event.e === 'gave-up') this.#tokens.drop(event.call);
    if (event.e === 'locked') {
      const { lock, call, token, by, t } = event;
      const hold = { by, token, since: t, name: call };
      this.counts.lockHolders++;
      this.#tokens.end(lock, call, token);
      this.#owners.take(lock, hold);
      this.#held.set(call, hold);
    }
    if (event.e === 'unlocking') {
      this.#owners.end(this.#held.get(event.call) as Hold, event.t, event.aborted);
      this.#held.delete(event.call);
    }
  }
}
