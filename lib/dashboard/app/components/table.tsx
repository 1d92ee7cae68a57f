import type { ComponentChildren, VNode } from 'preact';
import { number } from '../format.ts';
import type { List, Resource } from '../state/resources.ts';
import { hrefWith, replace, useRoute } from '../state/route.ts';
import { Empty, Loaded } from './layout.tsx';

const FIRST_ROWS = 50;

/** A heading, what goes in its cells, and a class for both. */
export type Column<T> = [heading: string, cell: (row: T) => ComponentChildren, kind?: 'figure' | 'wide' | 'actions'];

export function Table<T>({
  columns,
  rows,
  keyOf,
}: {
  columns: Column<T>[];
  rows: T[];
  keyOf: (row: T) => string;
}): VNode {
  return (
    <table>
      <thead>
        <tr>
          {columns.map(([heading, , kind]) => (
            <th key={heading} scope="col" class={kind}>
              {heading || <span class="unseen">Actions</span>}
            </th>
          ))}
        </tr>
      </thead>
      <tbody>
        {rows.map((row) => (
          <tr key={keyOf(row)}>
            {columns.map(([heading, cell, kind]) => (
              <td key={heading} class={kind} data-label={heading}>
                {cell(row)}
              </td>
            ))}
          </tr>
        ))}
      </tbody>
    </table>
  );
}

interface SearchBoxProps {
  label: string;
  value: string;
  onInput(value: string): void;
}

/** The page's one search field, which the "/" key finds by its id. */
export function SearchBox({ label, value, onInput }: SearchBoxProps): VNode {
  return (
    <input
      id="search"
      type="search"
      placeholder={label}
      aria-label={label}
      aria-keyshortcuts="/"
      value={value}
      onInput={({ currentTarget }) => onInput(currentTarget.value)}
    />
  );
}

export function Filter({ label }: { label: string }): VNode {
  const route = useRoute();
  const onInput = (filter: string): void => replace(hrefWith(route, { filter, rows: '' }));
  return <SearchBox label={label} value={route.query.get('filter') ?? ''} onInput={onInput} />;
}

interface FilteredProps<T> {
  list: Resource<List<T>>;
  /** Those of lower rank come first, and those of one rank go by name. */
  rankOf(item: T): number;
  none: VNode;
  children(items: T[]): ComponentChildren;
}

/** Shows the first of the items that the page's `Filter` lets through. */
export function Filtered<T extends { name: string }>({ list, rankOf, none, children }: FilteredProps<T>): VNode {
  const route = useRoute();
  const filter = (route.query.get('filter') ?? '').trim().toLowerCase();
  const rows = Math.max(FIRST_ROWS, Number(route.query.get('rows')) || 0);
  return (
    <Loaded resource={list}>
      {({ items, isCut }) => {
        const matches = items
          .filter(({ name }) => name.toLowerCase().includes(filter))
          .sort((a, b) => rankOf(a) - rankOf(b) || a.name.localeCompare(b.name));
        const nothing = items.length === 0 ? none : <Empty title="Nothing matches">Try a shorter filter.</Empty>;
        return (
          <>
            {matches.length > 0 ? children(matches.slice(0, rows)) : <div class="card">{nothing}</div>}
            {matches.length > rows && (
              <p class="tools more">
                <span class="muted">{number(matches.length - rows)} more</span>
                <button type="button" onClick={() => replace(hrefWith(route, { rows: String(rows * 4) }))}>
                  Show more
                </button>
              </p>
            )}
            {isCut && <p class="muted">Only {number(items.length)} are read. The command line lists them all.</p>}
          </>
        );
      }}
    </Loaded>
  );
}
