import { within } from '../../core/deadline.ts';
import { hasCode, messageOf } from '../../core/errors.ts';
import { quote } from '../../core/input.ts';
import type { ExpiryRule, S3Store } from '../../s3/index.ts';
import { newId } from '../../storage/layout.ts';
import { type Check, check, type Finding, fault, ok, skipped, warning } from './check.ts';

/** No queue's name begins with an underscore. */
const PROBES = '_doctor/';

/** Each right is tried by itself, on an object of the check's own that it leaves nothing of. */
export async function checkRights(s3: S3Store, timeoutMs: number): Promise<Check[]> {
  const key = PROBES + newId();
  const may = (verb: string, attempt: () => Promise<unknown>): Promise<Check> =>
    check(`S3 ${verb}`, async () => {
      await attempt();
      return ok(`Allowed in ${quote(s3.bucket)}.`);
    });
  const [list, get, remove] = await Promise.all([
    may('list', () => s3.list(PROBES, within(timeoutMs))[Symbol.asyncIterator]().next()),
    may('get', () => s3.get(key, within(timeoutMs))),
    may('delete', () => s3.delete([key], within(timeoutMs))),
  ]);
  if (remove.status !== 'ok') {
    return [list, get, { name: 'S3 put', ...skipped('What it put could not be deleted.') }, remove];
  }
  const put = await may('put', async () => {
    try {
      await s3.put(key, Buffer.from(key), within(timeoutMs));
      // A key for encryption at rest may allow the one and not the other.
      if (get.status === 'ok' && String(await s3.get(key, within(timeoutMs))) !== key) {
        throw new Error(
          'An object could not be read back as it was put. The store must have read-after-write consistency.',
        );
      }
    } finally {
      await s3.delete([key], within(timeoutMs));
    }
  });
  return [list, get, put, remove];
}

export function checkLifecycle(s3: S3Store, prefixes: string[], timeoutMs: number): Promise<Check> {
  return check('S3 lifecycle', async () => {
    try {
      return judgeRules(await s3.expiryRules(within(timeoutMs)), prefixes);
    } catch (error) {
      // No function needs this right, so its absence is no fault.
      if (!hasCode(error, 'UNAUTHORIZED')) throw error;
      return warning(`The rules cannot be read without s3:GetLifecycleConfiguration. ${messageOf(error)}`);
    }
  });
}

function judgeRules(rules: ExpiryRule[], prefixes: string[]): Finding {
  const named = (some: ExpiryRule[]): string =>
    some.map(({ id, prefix }) => `${quote(id)} (prefix ${quote(prefix)})`).join(', ');
  const harmful = rules.filter(
    ({ prefix }) => prefix === '' || prefixes.some((own) => own.startsWith(prefix) || prefix.startsWith(own)),
  );
  if (harmful.length > 0) return fault(`Payloads would be expired or archived by ${named(harmful)}. Remove that.`);
  if (rules.length > 0) return warning(`A queue whose name matched ${named(rules)} would lose its payloads.`);
  return ok('No rule expires an object.');
}
