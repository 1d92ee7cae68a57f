import { getEventListeners } from 'node:events';
import { expect, onTestFinished, test, vi } from 'vitest';
import { testLine } from '../harness/line.ts';
import { range } from './fixture.ts';

test('any number of waits share a signal with no warning, and leave no listener on it', async () => {
  const warned = vi.spyOn(process, 'emitWarning');
  onTestFinished(() => warned.mockRestore());
  const line = await testLine();
  const { signal } = new AbortController();
  const together = range(12).map(async (index) => {
    const held = await line.lock(`l${index}`).acquire({ signal });
    const round = await line.barrier('b', { parties: 12 }).enter({ signal });
    await round.leave({ signal });
    await held.release();
  });
  await Promise.all(together);
  expect(warned).not.toHaveBeenCalled();
  expect(getEventListeners(signal, 'abort')).toEqual([]);
});
