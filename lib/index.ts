export { type ConnectOptions, connect } from './connect.ts';
export type { Barrier } from './coordination/barrier/index.ts';
export { BarrierBrokenError, BarrierTimeoutError } from './coordination/errors.ts';
export type { FanIn } from './coordination/fan-in/index.ts';
export type * from './coordination/fan-in/types.ts';
export type { Lock } from './coordination/lock/index.ts';
export type {
  ArriveOptions,
  BarrierOptions,
  EnterOptions,
  FanInOptions,
  ListNamesOptions,
  WaitOptions,
} from './coordination/options.ts';
export type { Sequence } from './coordination/sequence.ts';
export type * from './coordination/types.ts';
export { BucketlineError, type ErrorCode } from './errors.ts';
export { PermanentError, RetryAfter } from './handler-errors.ts';
export type { SweepOptions, SweepResult } from './housekeeping.ts';
export type { Line } from './line.ts';
export type { Listing } from './listing.ts';
export type { Logger } from './logger.ts';
export type {
  Cause,
  CauseKind,
  Diagnosis,
  Holder,
  Period,
  Subject,
  Timeline,
} from './queue/diagnosis/types.ts';
export type { WhyOptions } from './queue/diagnosis/why.ts';
export type { Source, Target } from './queue/endpoints.ts';
export { BatchError, KeyConflictError } from './queue/errors.ts';
export type { QueueEvent } from './queue/history.ts';
export type {
  AckOptions,
  ConsumeBatchOptions,
  ConsumeOptions,
  DrainBatchOptions,
  DrainOptions,
  EnqueueOptions,
  ExtendOptions,
  FailOptions,
  LeaseOptions,
  ListOptions,
  MessageOptions,
  PeekOptions,
  ReplayOptions,
  StopOptions,
  UploadOptions,
} from './queue/options.ts';
export type { Queue } from './queue/queue.ts';
export type { Settings, SettingsInput } from './queue/settings.ts';
export type * from './queue/types.ts';
export type { WorkerInfo } from './queue/worker/presence.ts';
export type { Worker } from './queue/worker/worker.ts';
