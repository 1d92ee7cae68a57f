import { Semaphore } from '../core/semaphore.ts';

export const MAX_DELIVERIES = 200;

/**
 * Limits the deliveries that run at once, across queues. The reserve for each queue's first keeps targets that hang from
 * shutting the others out. A Lambda function has 1,024 file descriptors: deliveries hold up to 500 of them, idle
 * connections to targets 200, and S3 256.
 */
export function deliveryLimiter(limit = MAX_DELIVERIES): Semaphore {
  return new Semaphore(limit, { urgent: limit, first: Math.ceil(1.5 * limit) });
}
