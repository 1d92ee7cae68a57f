import { barriersView, locksView } from './coordination.ts';
import { type Child, h, type View } from './dom.ts';
import type { App } from './model.ts';
import { browser, type DomEvent } from './platform.ts';
import { queueView } from './queue.ts';
import { queuesView } from './queues.ts';

export interface Caller {
  admin: boolean;
  queues?: string[];
}

export interface Notice {
  text: string;
  isError: boolean;
}

interface Chrome {
  caller: Caller;
  notice: Notice | undefined;
  isLive: boolean;
  signOut(): void;
}

/** `place` is the address's fragment: a section, and for a queue its name, a tab and a cursor. */
export function shellView(app: App, place: string[], { caller, notice, isLive, signOut }: Chrome): View {
  const [section = 'queues'] = place;
  const sections = caller.queues ? ['Queues'] : ['Queues', 'Barriers', 'Locks'];
  const links = sections.map((label) => {
    const name = label.toLowerCase();
    return h('a', { href: `#/${name}`, 'aria-current': name === section && 'page' }, label);
  });
  return h(
    'div.shell',
    {},
    h(
      'header.bar',
      {},
      h('a.brand', { href: '#/queues' }, logo(), 'bucketline'),
      h('nav', { 'aria-label': 'Sections' }, links),
      h(`span.live.${isLive ? 'good' : 'bad'}`, {}, isLive ? 'Live' : 'Retrying'),
      !caller.admin && h('span.chip', {}, 'Read only'),
      h('button.quiet', { type: 'button', onclick: () => signOut() }, 'Sign out'),
    ),
    h('main', { id: 'main', tabindex: '-1' }, pageView(app, place)),
    h('div.notices', { role: 'status' }, notice && h(notice.isError ? 'p.notice.bad' : 'p.notice', {}, notice.text)),
  );
}

export function pageView(app: App, [section, name, tab, cursor]: string[]): Child {
  if (section === 'barriers') return barriersView(app);
  if (section === 'locks') return locksView(app);
  // Only a queue's name may reach a path: a link must not be able to aim the buttons elsewhere.
  return name && /^[a-z0-9][\w.-]*$/i.test(name) ? queueView(app, name, tab, cursor) : queuesView(app);
}

export function signInView(refusal: string | undefined, signIn: (token: string) => void): View {
  const onsubmit = (event: DomEvent): void => {
    event.preventDefault();
    const typed = browser().document.getElementById('token')?.value ?? '';
    signIn(typed.trim().replace(/^bearer +/i, ''));
  };
  return h(
    'main.gate',
    {},
    h(
      'form.card',
      { onsubmit },
      h('h1.brand', {}, logo(), 'bucketline'),
      h(
        'p.muted',
        {},
        'Sign in with the admin token to mend queues, or with a token of the scope "read" to watch them.',
      ),
      // For password managers, which file a secret under a name.
      h('input', { hidden: true, autocomplete: 'username', value: 'bucketline' }),
      h('label', { for: 'token' }, 'Token'),
      h('input', { id: 'token', type: 'password', required: true, autocomplete: 'current-password' }),
      refusal && h('p.problem', { role: 'alert' }, refusal),
      h('button.primary', { type: 'submit' }, 'Sign in'),
      h('p.hint', {}, 'With "bucketline dev", it is in .bucketline/admin-token.'),
    ),
  );
}

export function logo(): View {
  return h('span.logo', { 'aria-hidden': 'true' }, h('i', {}), h('i', {}), h('i', {}));
}
