import type { Pass } from './duty.ts';
/** Deletes the objects that no entry, timer or dead letter has taken over in time, or that one has given up. */
export async function deleteUnownedObjects({ objects, count, signal }: Pass): Promise<void> {
  count('deletedObjects', await objects.sweep(signal));
}
