import type { Message } from '../core/types.ts';

const ATTRIBUTE = 'BUCKETLINE_ATTRIBUTE_';

/** What a command is told of its message. `undefined` removes what an outer `work` left in `inherited`. */
export function variablesOf(queue: string, message: Message, inherited: NodeJS.ProcessEnv): NodeJS.ProcessEnv {
  const variables: NodeJS.ProcessEnv = {};
  for (const name of Object.keys(inherited)) if (name.startsWith(ATTRIBUTE)) variables[name] = undefined;
  const taken = new Set<string>();
  for (const [name, value] of Object.entries(message.attributes)) {
    const variable = ATTRIBUTE + name.replace(/\W/g, '_').toUpperCase();
    // Where two names come to one variable, either value could be the wrong one.
    variables[variable] = taken.has(variable) ? undefined : withoutNul(value);
    taken.add(variable);
  }
  return {
    ...variables,
    BUCKETLINE_QUEUE: queue,
    BUCKETLINE_MESSAGE_ID: message.id,
    BUCKETLINE_GROUP: withoutNul(message.group ?? ''),
    BUCKETLINE_ATTEMPT: String(message.attempt),
    BUCKETLINE_FENCING_TOKEN: String(message.fencingToken),
    BUCKETLINE_CONTENT_TYPE: message.contentType,
    BUCKETLINE_ENQUEUED_AT: message.enqueuedAt.toISOString(),
    BUCKETLINE_ATTRIBUTES: JSON.stringify(message.attributes),
  };
}

/** No variable can hold a NUL, and one message must not keep the command from starting. */
function withoutNul(text: string): string {
  return text.replaceAll('\0', '\ufffd');
}
