import { messageOf } from '../../core/errors.ts';

export interface Finding {
  /** A `fault` stops or endangers messages. A check is `skipped` when another's fault keeps it from running. */
  status: 'ok' | 'warning' | 'fault' | 'skipped';
  detail: string;
}

export interface Check extends Finding {
  name: string;
}

/** Whatever a check throws is its own fault, and no other's. */
export async function check(name: string, look: () => Finding | Promise<Finding>): Promise<Check> {
  try {
    return { name, ...(await look()) };
  } catch (error) {
    return { name, ...fault(messageOf(error)) };
  }
}

export const ok = (detail: string): Finding => ({ status: 'ok', detail });
export const warning = (detail: string): Finding => ({ status: 'warning', detail });
export const fault = (detail: string): Finding => ({ status: 'fault', detail });
export const skipped = (detail: string): Finding => ({ status: 'skipped', detail });
