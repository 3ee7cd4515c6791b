import { keyOf } from "../channel";
import { Link } from "../components/Link";
import { type Column, Table } from "../components/Table";
import { classes, counted } from "../format";
import { usePages } from "../hooks/usePages";
import { useScroller } from "../hooks/useScroller";
import type { Listing, Order, TensorRow } from "../protocol";
import { CALL_COLUMNS, isRecomputable, TRACE_COLUMNS } from "./tensorColumns";

interface Props {
  listing: Listing;
  /** The slot of the tensor on display. */
  shown?: number;
  replays: boolean;
  onOrder: (order: Order) => void;
  onMaterialize: (row: TensorRow) => void;
  onGoTo?: (call: number) => void;
}

export function TensorTable({ listing, shown, replays, onOrder, onMaterialize, onGoTo }: Props) {
  const scroller = useScroller({ header: true });
  const rows = usePages("tensors", { listing }, scroller);
  const ofCall = listing.call !== null;
  const path: Column<TensorRow> = {
    name: "path",
    title: (row) => row.path,
    content: (row) => <Link onClick={() => onGoTo?.(row.call)}>{row.path}</Link>,
  };
  const columns = ofCall ? CALL_COLUMNS : [path, ...TRACE_COLUMNS];
  return (
    <Table
      label={ofCall ? "Tensors of the call" : "All tensors"}
      query={keyOf("tensors", listing)}
      rows={rows}
      scroller={scroller}
      columns={columns.filter((column) => !rows.page?.idle.includes(column.name))}
      sorting={{ order: listing, onOrder }}
      isCurrent={(row) => row.slot === shown}
      pinned={(row) => (
        <button
          type="button"
          class={classes(!row.kept && "tm-unkept")}
          title={hintFor(row, replays)}
          onClick={() => onMaterialize(row)}
        >
          Materialize
        </button>
      )}
      footer={rows.total ? !ofCall && counted(rows.total, "tensor") : "No tensors."}
    />
  );
}

function hintFor(row: TensorRow, replays: boolean): string {
  if (row.kept) return "Show the values, and put them in a new variable";
  if (replays && isRecomputable(row)) return "No copy was kept: run its step again to recompute it";
  return row.unread ?? "No copy was kept";
}
