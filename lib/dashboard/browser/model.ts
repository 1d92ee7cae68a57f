import type * as diagnosis from '../../admin/diagnosis.ts';
import type { BarrierStatus, LockStatus } from '../../coordination/types.ts';
import type { Settings } from '../../core/settings.ts';
import type * as library from '../../core/types.ts';

/** A value as the API sends it. */
export type Json<T> = T extends Date ? string : T extends object ? { [Key in keyof T]: Json<T[Key]> } : T;

export type Diagnosis = Json<diagnosis.Diagnosis>;
export type Cause = Json<diagnosis.Cause>;
export type Subject = Json<diagnosis.Subject>;
export type QueueEvent = Json<library.QueueEvent>;
export type Worker = Json<library.WorkerInfo>;
export type Barrier = Json<BarrierStatus>;
export type Lock = Json<LockStatus>;

export interface Queue {
  name: string;
  settings: Settings;
  stats: library.Stats;
}

export interface Message extends Json<Omit<library.MessageView, 'bytes' | 'text' | 'json' | 'stream'>> {
  attempts: number;
  bodyBase64?: string;
  previewBase64?: string;
  damaged?: true;
  state?: library.PeekedMessage['state'];
  error?: string;
  failedAt?: string;
}

/** The last answer to a request that is being repeated, and the error if the latest try failed. */
export interface Resource<T> {
  data?: T;
  error?: string;
}

export interface Action {
  label: string;
  /** It is a POST to this. */
  path: string;
  /** What to say once it is done. */
  done: string;
  /** Asked first, for what cannot be undone. */
  question?: string;
  isPrimary?: boolean;
}

export interface Choices {
  filter: string;
  /** How many rows of a long list are shown. */
  rows: number;
}

/** All that a view may know and do. */
export interface App extends Choices {
  isAdmin: boolean;
  /** The path of the action that is under way. */
  busy: string | undefined;
  /** Kept fresh for as long as views go on asking for it. With `list`, the pages of that field are joined. */
  read<T>(path: string, list?: string): Resource<T>;
  choose(choices: Partial<Choices>): void;
  act(action: Action): void;
  copy(text: string): void;
}
