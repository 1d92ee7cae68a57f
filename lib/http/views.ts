import * as z from 'zod';
import { hasCode } from '../core/errors.ts';
import type { MessageView } from '../core/types.ts';
import { HTTP_LIMITS } from './limits.ts';

export const messageSchema = z.object({
  id: z.string(),
  group: z.string().optional(),
  priority: z.int(),
  attributes: z.record(z.string(), z.string()),
  contentType: z.string(),
  size: z.int(),
  enqueuedAt: z.date(),
  bodyBase64: z.string().optional(),
});

export const listedSchema = messageSchema.extend({
  attempts: z.int(),
  previewBase64: z.string().optional().describe('The start of a body that is too large for a listing.'),
});

export function viewOf(message: MessageView): z.output<typeof messageSchema> {
  const { id, group, priority, attributes, contentType, size, enqueuedAt } = message;
  return { id, group, priority, attributes, contentType, size, enqueuedAt };
}

export async function listedViewOf(
  message: MessageView & { attempts: number },
): Promise<z.output<typeof listedSchema>> {
  const view = { ...viewOf(message), attempts: message.attempts };
  try {
    if (message.size > HTTP_LIMITS.listedBodyBytes) return { ...view, previewBase64: await preview(message) };
    return { ...view, bodyBase64: (await message.bytes()).toString('base64') };
  } catch (error) {
    // A damaged body is a reason to look at a listing, so it must not break one.
    if (hasCode(error, 'CORRUPT_PAYLOAD', 'NOT_FOUND')) return view;
    throw error;
  }
}

async function preview(message: MessageView): Promise<string> {
  let start = Buffer.alloc(0);
  for await (const chunk of await message.stream()) {
    start = Buffer.concat([start, chunk], Math.min(start.length + chunk.length, HTTP_LIMITS.listedBodyBytes));
    if (start.length === HTTP_LIMITS.listedBodyBytes) break;
  }
  return start.toString('base64');
}
