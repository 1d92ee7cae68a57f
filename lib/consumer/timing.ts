/** The delays and time limits of a consumer's loop and its handlers, in milliseconds. */
export const TIMING = {
  // Waiting for work

  /** A consumer that is not first in line waits this long after a change, so that the first one need not race it. */
  standbyDelayMs: 20,
  /** The second in line waits this long before it moves a due timer, since a move takes a few requests to S3. */
  standbyMoveDelayMs: 200,
  /** A consumer with no free slot keeps its place in the idle list this long, since most handlers are quick. */
  busyMs: 50,
  /** A consumer far down the idle list watches only its neighbours, and reads again this often in case it missed one. */
  standbyRereadMs: 90_000,
  /** A search that has stopped at the horizon goes on after this. */
  paceMs: 25,
  /** The frontier waits this long at most for a copy. After that, reading the log twice costs less than the delay. */
  copyWaitMs: 3000,

  // Sharing a ledger

  /** For this long after its own write, a consumer assumes that nobody else has written, and saves a read. */
  ownWriteMs: 15,
  /** A first lost race is tried again at once if the try took less than this, because another costs little. */
  quickTryMs: 3,
  /** The longest pause after a lost race. Any longer would keep finished messages from being acknowledged. */
  maxConflictPauseMs: 400,

  // Sharing slots among partitions

  /** One partition may keep a worker's slots this long while another waits. Staying saves writes to the ledger. */
  sliceMs: 500,
  /** It may keep them longer where other workers are busy too, because they will serve the partitions that wait. */
  sharedSliceMs: 5000,
  /** Among many workers it may keep them longer still, but not for so long that a partition with fewer falls far behind. */
  crowdedSliceMs: 60_000,

  /** Under a queue's limits, a partition whose turn it is loses it if nobody has used it in this time. */
  unusedTurnMs: 500,
  /** The report of a start waits this long at most for an outcome, with which it can share a write. */
  startReportMs: 25,
  /** A handler counts as started when the event loop next turns, or this long after its call if that is sooner. */
  startStallMs: 50,

  // Failures

  /** After a store has failed, a consumer leaves it alone this long, so that an outage is not met with a storm. */
  backOffMs: 1000,
  /** While the journal of failures is too long, a consumer claims nothing, and looks this often whether it still is. */
  foldingMs: 50,
  /** The longest that a turn waits for another change by its own connection, which may have to ask S3. */
  giveWayMs: 200,
  /** A worker that could not get a session or report to a fan-in tries again after this. */
  retryMs: 500,
  /** A turn that took this long has met an outage, which may have kept other consumers from reporting in time. */
  outageMs: 1000,
  /** After a death, isolated suspects wait this long for the other partitions to claim those that are not isolated. */
  isolatedWaitMs: 250,

  // Handlers

  /** A worker times its handlers out itself. The stored deadline is this much later, for when the worker is stuck. */
  deadlineGraceMs: 2000,
  /** Of a lease with a deadline, this much is kept for storing the outcome. */
  reportMs: 750,
  /** An aborted handler keeps its slot and its groups this long at most, so that one that hangs does not stop them. */
  abortGraceMs: 30_000,
  /** A worker that nobody listens to warns of failures at most this often. */
  warnEveryMs: 60_000,

  // Drains

  /** The last tenth of a drain's time is kept for handing messages back, within these bounds. */
  drainMarginMs: { least: 200, most: 1000 },
  /** A drain waits this far past its deadline for a slow ZooKeeper, because to give up would leave leases behind. */
  drainOverrunMs: 1000,
  /** A store that is down fails again after each back-off, so a drain takes an error older than this as past. */
  drainErrorMs: 2000,

  // Pulled leases

  /** A request that holds one message looks for more for this long at most, or for a tenth of the lease. */
  gatherMs: 1000,
} as const;
