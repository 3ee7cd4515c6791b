import { useLayoutEffect, useRef } from "preact/hooks";
import { keyOf } from "../channel";
import { classes, counted } from "../format";
import { usePages } from "../hooks/usePages";
import { ROW_HEIGHT, useScroller } from "../hooks/useScroller";
import { useWidth } from "../hooks/useWidth";
import type { Listing, Order, TensorRow } from "../protocol";
import { CALL_COLUMNS, type Column, TRACE_COLUMNS } from "../tensorColumns";

export const UNSORTED: Order = { sort: null, descending: false };

/** In less room than this, a call's tensors take two lines each, so that no column is hidden. */
const ONE_LINE_FROM = 900;
const STACKED_HEIGHT = 42;

interface Props {
  listing: Listing;
  /** The slot of the tensor on display. */
  shown?: number;
  onOrder: (order: Order) => void;
  onMaterialize: (row: TensorRow) => void;
  onGoTo?: (call: number) => void;
}

export function TensorTable({ listing, shown, onOrder, onMaterialize, onGoTo }: Props) {
  const [frame, width] = useWidth<HTMLDivElement>();
  const stacked = listing.call !== null && width < ONE_LINE_FROM;
  const rowHeight = stacked ? STACKED_HEIGHT : ROW_HEIGHT;
  const scroller = useScroller({ rowHeight, header: true });
  const rows = usePages("tensors", { listing }, scroller);
  const columns = listing.call === null ? TRACE_COLUMNS : CALL_COLUMNS;
  const { positions, before, after } = scroller.layout(rows.total);

  const key = keyOf("tensors", listing);
  const scrolled = useRef(key);
  useLayoutEffect(() => {
    if (scrolled.current !== key) scroller.rewind();
    scrolled.current = key;
  });

  const cell = (row: TensorRow, column: Column) => (
    <td
      key={column.name}
      class={classes(
        `tm-column-${column.name}`,
        column.numeric && "tm-number",
        column.style?.(row),
      )}
      title={column.title(row)}
    >
      {column.name === "path" && onGoTo ? (
        <button type="button" class="tm-link" onClick={() => onGoTo(row.call)}>
          {row.path}
        </button>
      ) : (
        column.text(row)
      )}
    </td>
  );

  return (
    <div class="tm-tensors" style={{ "--tm-row": `${rowHeight}px` }} ref={frame}>
      {rows.problem && <p class="tm-problem">{rows.problem}</p>}
      <div
        class="tm-table"
        ref={scroller.ref}
        onScroll={scroller.onScroll}
        onWheel={scroller.onWheel}
      >
        <table
          class={classes(rows.stale && "tm-stale", stacked && "tm-stacked")}
          aria-label={listing.call === null ? "All tensors" : "Tensors of the call"}
          aria-rowcount={rows.total + 1}
          aria-busy={rows.stale}
          hidden={rows.total === 0 || rows.problem !== undefined}
        >
          <thead>
            <tr>
              {columns.map((column) => (
                <Heading key={column.name} column={column} order={listing} onOrder={onOrder} />
              ))}
              <th class="tm-pinned" aria-label="values" />
            </tr>
          </thead>
          <tbody style={{ "--before": `${before}px`, "--after": `${after}px` }}>
            {positions.map((position) => {
              const row = rows.at(position);
              if (!row) return <tr key={`gap ${position}`} />;
              return (
                <tr
                  key={row.slot}
                  class={classes(row.unread && "tm-unread")}
                  aria-rowindex={position + 2}
                  aria-current={row.slot === shown}
                >
                  {columns.map((column) => cell(row, column))}
                  <td class="tm-pinned">
                    <MaterializeButton row={row} onClick={() => onMaterialize(row)} />
                  </td>
                </tr>
              );
            })}
          </tbody>
        </table>
      </div>
      {rows.ready && (listing.call === null || rows.total === 0) && (
        <p class="tm-count">{rows.total ? counted(rows.total, "tensor") : "No tensors."}</p>
      )}
    </div>
  );
}

function Heading(props: { column: Column; order: Order; onOrder: (order: Order) => void }) {
  const { column, order, onOrder } = props;
  const active = order.sort === column.name;
  // Of numbers the largest are wanted first. A third click restores the original order.
  const first = column.numeric && column.name !== "min" && column.name !== "step";
  const reversed = active && order.descending !== first;
  const next = reversed ? UNSORTED : { sort: column.name, descending: active ? !first : first };
  return (
    <th
      class={classes(column.numeric && "tm-number")}
      aria-sort={active ? (order.descending ? "descending" : "ascending") : undefined}
    >
      <button type="button" onClick={() => onOrder(next)}>
        {column.name}
      </button>
    </th>
  );
}

function MaterializeButton({ row, onClick }: { row: TensorRow; onClick: () => void }) {
  const title = row.kept ? "Show the values, and put them in a new variable" : "No copy was kept";
  return (
    <button
      type="button"
      class={classes(!row.kept && "tm-unkept")}
      title={row.unread ?? title}
      onClick={onClick}
    >
      Materialize
    </button>
  );
}
