import { request, resources } from './api.ts';
import { type Mounted, patch, type View } from './dom.ts';
import type { Action, App, Choices } from './model.ts';
import { browser } from './platform.ts';
import { type Caller, type Notice, shellView, signInView } from './shell.ts';

export function start(): void {
  const { document, location, navigator, sessionStorage } = browser();
  const tokenKey = 'bucketline-token';
  const firstChoices: Choices = { filter: '', rows: 50 };
  let choices = firstChoices;
  let session: (Caller & { token: string }) | undefined;
  let refusal: string | undefined;
  let notice: Notice | undefined;
  let busy: string | undefined;
  let mounted: Mounted[] = [];

  const call = <T>(method: string, path: string): Promise<T> =>
    request<T>(session?.token ?? '', method, path).catch((error: Error & { status?: number }) => {
      if (error.status === 401 && session) signOut(error.message);
      throw error;
    });
  const watched = resources((path) => call('GET', path), render);

  function render(): void {
    const wasFocused = document.activeElement !== document.body;
    mounted = patch(document.body, mounted, [view()]);
    watched.prune();
    // The button that was pressed has often gone with its row.
    if (wasFocused && document.activeElement === document.body) focus('main');
  }

  function view(): View {
    if (!session) return signInView(refusal, signIn);
    const choose = (changes: Partial<Choices>): void => {
      choices = { ...choices, ...changes };
      render();
    };
    const app: App = { ...choices, isAdmin: session.admin, busy, read: watched.read, choose, act, copy };
    const place = location.hash.split('/').slice(1);
    document.title = [place[1], 'bucketline'].filter(Boolean).join(' · ');
    return shellView(app, place, { caller: session, notice, isLive: !watched.isFailing(), signOut });
  }

  function focus(id: string): void {
    document.getElementById(id)?.focus({ preventScroll: true });
  }

  async function signIn(token: string): Promise<void> {
    try {
      if (/[^!-~]/.test(token)) throw new Error('A token has no spaces, and only ASCII characters.');
      session = { ...(await request<Caller>(token, 'GET', '/whoami')), token };
      // It lasts as long as the tab, and unlike a cookie no other site can have it sent.
      sessionStorage.setItem(tokenKey, token);
      render();
    } catch (error) {
      signOut((error as Error).message);
    }
  }

  function signOut(reason?: string): void {
    sessionStorage.removeItem(tokenKey);
    [session, refusal] = [undefined, reason];
    render();
    focus('token');
  }

  function tell(text: string, isError = false): void {
    const told = { text, isError };
    notice = told;
    render();
    const clear = (): void => {
      if (notice === told) notice = undefined;
      render();
    };
    setTimeout(clear, isError ? 10_000 : 4000);
  }

  async function act({ path, done, question }: Action): Promise<void> {
    if (busy !== undefined || (question && !browser().confirm(question))) return;
    busy = path;
    render();
    const error = await call('POST', path).then(
      () => undefined,
      (refused: Error) => refused.message,
    );
    busy = undefined;
    watched.refresh();
    tell(error ?? done, error !== undefined);
  }

  function copy(text: string): void {
    (navigator.clipboard?.writeText(text) ?? Promise.reject()).then(
      () => tell('Copied.'),
      () => tell('The browser would not copy it. Select the text instead.', true),
    );
  }

  browser().addEventListener('visibilitychange', watched.refresh);
  browser().addEventListener('hashchange', ({ oldURL = '' }) => {
    const pageOf = (address: string): string => String(address.split('#')[1]?.split('/').slice(0, 3));
    choices = firstChoices;
    render();
    if (pageOf(oldURL) === pageOf(location.hash)) return;
    browser().scrollTo(0, 0);
    focus('main');
  });
  browser().addEventListener('keydown', (event) => {
    const filter = document.getElementById('filter');
    if (event.key !== '/' || !filter || event.target === filter) return;
    event.preventDefault();
    filter.focus();
  });

  const stored = sessionStorage.getItem(tokenKey);
  if (stored) void signIn(stored);
  else signOut();
}
