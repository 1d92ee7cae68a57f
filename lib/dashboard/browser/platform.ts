// The little of the browser that the dashboard uses. TypeScript's own DOM types are global, and would leak into the
// server's code.

export interface DomNode {
  nodeValue: string | null;
  remove(): void;
}

export interface DomElement extends DomNode {
  childNodes: ArrayLike<DomNode>;
  style: { cssText: string };
  dataset: Record<string, string | undefined>;
  value: string;
  focus(options?: { preventScroll: boolean }): void;
  insertBefore(node: DomNode, before: DomNode | null): void;
  setAttribute(name: string, value: string): void;
  removeAttribute(name: string): void;
}

export interface DomEvent {
  key?: string;
  oldURL?: string;
  target: DomElement;
  preventDefault(): void;
}

interface Browser {
  document: {
    title: string;
    hidden: boolean;
    body: DomElement;
    activeElement: DomElement | null;
    createElement(tag: string): DomElement;
    createTextNode(text: string): DomNode;
    getElementById(id: string): DomElement | null;
  };
  location: { hash: string; pathname: string };
  navigator: { clipboard?: { writeText(text: string): Promise<void> } };
  sessionStorage: {
    getItem(key: string): string | null;
    setItem(key: string, value: string): void;
    removeItem(key: string): void;
  };
  addEventListener(type: string, listener: (event: DomEvent) => void): void;
  confirm(question: string): boolean;
  scrollTo(x: number, y: number): void;
}

export function browser(): Browser {
  return globalThis as unknown as Browser;
}
