import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import { classes } from "../format";
import type { Rows } from "../hooks/usePages";
import type { Scroller } from "../hooks/useScroller";
import { useTableKeys } from "../hooks/useTableKeys";
import { ONCE } from "../keys";
import type { Order } from "../protocol";
import { Problem } from "./Problem";

export const UNSORTED: Order = { sort: null, descending: false };

export interface Column<Row> {
  name: string;
  /** What its heading says, if not `name`. */
  heading?: string;
  numeric?: boolean;
  /** It names the row, so it stays in sight while the rest scrolls sideways. */
  sticky?: boolean;
  content: (row: Row) => ComponentChildren;
  title?: (row: Row) => string;
  style?: (row: Row) => string | false;
}

interface Sorting {
  order: Order;
  onOrder: (order: Order) => void;
}

interface Props<Row> {
  label: string;
  /** Names the list. When it changes, the table scrolls back to its top. */
  query: string;
  rows: Rows<Row>;
  scroller: Scroller;
  columns: Column<Row>[];
  sorting?: Sorting;
  isCurrent?: (row: Row) => boolean;
  /** For a click anywhere in a row. Some cell must offer the same to the keyboard. */
  onPick?: (row: Row) => void;
  /** Stays in sight at the end of the row while the rest scrolls sideways. */
  pinned?: (row: Row) => ComponentChildren;
  footer?: string | false;
}

/** A table of any length, one line a row, of which only the rows in sight exist. */
export function Table<Row>({ rows, scroller, columns, pinned, query, ...props }: Props<Row>) {
  const { positions, before, after } = scroller.layout(rows.total);
  const scrolled = useRef(query);
  useLayoutEffect(() => {
    if (scrolled.current !== query) scroller.rewind();
    scrolled.current = query;
    const sticky = scroller.ref.current?.querySelector<HTMLElement>("th.tm-sticky");
    scroller.ref.current?.style.setProperty("--tm-sticky", `${sticky?.offsetWidth ?? 0}px`);
  });
  const cell = (row: Row, { name, numeric, sticky, style, title, content }: Column<Row>) => (
    <td
      key={name}
      class={classes(
        `tm-column-${name}`,
        numeric && "tm-number",
        sticky && "tm-sticky",
        style?.(row),
      )}
      title={title?.(row)}
    >
      {content(row)}
    </td>
  );
  return (
    <div class="tm-tensors">
      <Problem text={rows.problem} />
      <div
        class="tm-table"
        ref={scroller.ref}
        onScroll={scroller.onScroll}
        onWheel={scroller.onWheel}
        {...useTableKeys(scroller, rows.total)}
      >
        <table
          class={classes(rows.stale && "tm-stale")}
          aria-label={props.label}
          aria-rowcount={rows.total + 1}
          aria-busy={rows.stale}
          hidden={rows.total === 0 || rows.problem !== undefined}
        >
          <thead>
            <tr aria-rowindex={1}>
              {columns.map((column) => (
                <Heading key={column.name} column={column} sorting={props.sorting} />
              ))}
              {pinned && <th class="tm-pinned" aria-label="values" />}
            </tr>
          </thead>
          <tbody style={{ "--before": `${before}px`, "--after": `${after}px` }}>
            {positions.map((position) => {
              const row = rows.at(position);
              if (!row) return <tr key={position} />;
              return (
                <tr
                  key={position}
                  aria-rowindex={position + 2}
                  aria-current={props.isCurrent?.(row)}
                  onClick={() => props.onPick?.(row)}
                >
                  {columns.map((column) => cell(row, column))}
                  {pinned && (
                    <td class="tm-pinned" {...ONCE}>
                      {pinned(row)}
                    </td>
                  )}
                </tr>
              );
            })}
          </tbody>
        </table>
      </div>
      {rows.ready && props.footer && <p class="tm-count">{props.footer}</p>}
    </div>
  );
}

function Heading<Row>({ column, sorting }: { column: Column<Row>; sorting?: Sorting }) {
  const style = classes(column.numeric && "tm-number", column.sticky && "tm-sticky");
  const text = column.heading ?? column.name;
  if (!sorting) return <th class={style}>{text}</th>;
  const { order, onOrder } = sorting;
  const active = order.sort === column.name;
  // Of numbers the largest are wanted first. A third click restores the original order.
  const first = Boolean(column.numeric) && column.name !== "min" && column.name !== "step";
  const reversed = active && order.descending !== first;
  const next = reversed ? UNSORTED : { sort: column.name, descending: active ? !first : first };
  return (
    <th
      class={style}
      aria-sort={active ? (order.descending ? "descending" : "ascending") : undefined}
    >
      <button type="button" onClick={() => onOrder(next)}>
        {text}
      </button>
    </th>
  );
}
