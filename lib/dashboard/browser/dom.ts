import { browser, type DomElement, type DomEvent, type DomNode } from './platform.ts';

type Props = Record<string, string | boolean | undefined | ((event: DomEvent) => void)>;

/** An element that is to be. A string among its children only ever becomes a text node. */
export interface View {
  tag: string;
  props: Props;
  children: (View | string)[];
}

export type Child = View | string | false | undefined | Child[];

export interface Mounted {
  key: string;
  view: View | string;
  node: DomNode;
  children: Mounted[];
}

/** `h('p.note', {}, 'text')` is a paragraph of the class "note". The prop `key` tells the rows of a list apart. */
export function h(selector: string, props: Props, ...children: Child[]): View {
  const [tag = 'div', ...classes] = selector.split('.');
  return { tag, props: { class: classes.join(' ') || undefined, ...props }, children: flatten(children) };
}

export function flatten(children: Child[]): (View | string)[] {
  return children.flatMap((child) => (Array.isArray(child) ? flatten(child) : child || []));
}

/** Changes only what differs, so that a refresh leaves the focus, a selection and an open row as they were. */
export function patch(parent: DomElement, before: Mounted[], views: (View | string)[]): Mounted[] {
  const { document } = browser();
  const left = new Map(before.map((mounted) => [mounted.key, mounted]));
  const seen = new Map<string, number>();
  const after = views.map((view): Mounted => {
    const kind = typeof view === 'string' ? '' : `${view.tag} ${view.props.key ?? view.props.class}`;
    seen.set(kind, (seen.get(kind) ?? 0) + 1);
    const key = `${seen.get(kind)} ${kind}`;
    const old = left.get(key);
    left.delete(key);
    if (typeof view === 'string') {
      const node = old?.node ?? document.createTextNode(view);
      if (node.nodeValue !== view) node.nodeValue = view;
      return { key, view, node, children: [] };
    }
    const node = (old?.node ?? document.createElement(view.tag)) as DomElement;
    setProps(node, typeof old?.view === 'object' ? old.view.props : {}, view.props);
    return { key, view, node, children: patch(node, old?.children ?? [], view.children) };
  });
  for (const { node } of left.values()) node.remove();
  for (const [index, { node }] of after.entries()) {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  }
  return after;
}

export function setProps(node: DomElement, before: Props, after: Props): void {
  for (const name of Object.keys({ ...before, ...after })) {
    const value = after[name];
    if (name === 'key' || value === before[name]) continue;
    if (name.startsWith('on') || name === 'value') Object.assign(node, { [name]: value ?? null });
    // The Content-Security-Policy forbids the attribute, and allows this.
    else if (name === 'style') node.style.cssText = String(value ?? '');
    else if (value === undefined || value === false) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? '' : String(value));
  }
}
