import type { VNode } from 'preact';
import { useLayoutEffect, useState } from 'preact/hooks';
import { MESSAGE_STATES } from '../../../core/message-types.ts';
import { BackLink, Empty, Section, Title } from '../components/layout.tsx';
import { COLUMNS, MessageList, MessageTable, stateLabel } from '../components/messages.tsx';
import { SearchBox } from '../components/table.tsx';
import { UserText } from '../components/text.tsx';
import type { Message } from '../model.ts';
import { withQuery } from '../state/api.ts';
import { useResource } from '../state/resources.ts';
import { go, hrefOf, hrefWith, replace, useRoute } from '../state/route.ts';

const FOUND = [COLUMNS.attempts, COLUMNS.state, COLUMNS.enqueued];

/** Only such text may go in a path. Any other could aim a request elsewhere. */
export function mayBeId(text: string): boolean {
  return /^[a-z0-9-]{1,100}$/i.test(text);
}

export function SearchForm({ queue, text = '' }: { queue: string; text?: string }): VNode {
  const [typed, setTyped] = useState(text);
  useLayoutEffect(() => setTyped(text), [text]);
  const submit = (event: SubmitEvent): void => {
    event.preventDefault();
    go(hrefOf(['queues', queue, 'search'], typed.trim() ? { for: typed.trim() } : {}));
  };
  return (
    <search>
      <form onSubmit={submit}>
        <SearchBox label="Find by id, key or group" value={typed} onInput={setTyped} />
      </form>
    </search>
  );
}

/** The text is tried as an id, as an idempotency key and as a group. With none, every retained message is listed. */
export function SearchPage({ queue }: { queue: string }): VNode {
  const route = useRoute();
  const text = route.query.get('for') ?? '';
  const state = route.query.get('state') ?? '';
  const asId = useResource<Message>(mayBeId(text) ? `/queues/${queue}/messages/${text}` : undefined);
  const asKey = useResource<Message>(
    text ? withQuery(`/queues/${queue}/message`, { idempotencyKey: text }) : undefined,
  );
  const [byId, byKey] = [asId.data, asKey.data];
  // That nothing matches is known only once both have been refused.
  const asked = [...(mayBeId(text) ? [asId] : []), ...(text ? [asKey] : [])];
  const isKnown = byKey !== undefined || asked.every(({ error }) => error?.isRefusal);
  useLayoutEffect(() => {
    if (byId) replace(hrefOf(['queues', queue, 'messages', byId.id]));
  }, [byId]);

  const from = withQuery('find', { group: text, state });
  const states = (
    <select
      aria-label="State"
      value={state}
      onChange={({ currentTarget }) => replace(hrefWith(route, { state: currentTarget.value, find: [] }))}
    >
      <option value="">Any state</option>
      {MESSAGE_STATES.map((each) => (
        <option key={each} value={each}>
          {stateLabel(each)}
        </option>
      ))}
    </select>
  );
  const none = isKnown ? (
    <Empty title={byKey ? 'No group matches' : 'No message matches'}>
      A key or a group must match exactly, and only retained messages are found.
    </Empty>
  ) : (
    <Empty title="No group matches">Still looking for it as an id and as a key.</Empty>
  );
  return (
    <>
      <BackLink from="" to={hrefOf(['queues', queue])}>
        {queue}
      </BackLink>
      <Title heading="Search" about={`In ${queue}, finished and delayed messages included.`}>
        <SearchForm queue={queue} text={text} />
      </Title>
      {byKey && (
        <Section heading="With the key" about={<UserText text={text} />}>
          <MessageTable queue={queue} columns={FOUND} messages={[byKey]} />
        </Section>
      )}
      <Section heading={text ? 'In the group' : 'All messages'} about={text && <UserText text={text} />} tools={states}>
        <MessageList key={from} queue={queue} from={from} columns={FOUND} none={none} />
      </Section>
    </>
  );
}
