import { words } from "../cells";
import { keyOf } from "../channel";
import { PathLink } from "../components/Link";
import { type Column, Table } from "../components/Table";
import { classes, counted } from "../format";
import { usePages } from "../hooks/usePages";
import { useScroller } from "../hooks/useScroller";
import { useWidth } from "../hooks/useWidth";
import type { Listing, Order, Screen, Slot, TensorRow } from "../protocol";
import { CALL_COLUMNS, isRecomputable, traceColumns } from "./tensorColumns";

interface Props {
  listing: Listing;
  /** The slot of the tensor on display. */
  shown?: Slot;
  screen: Screen;
  onOrder: (order: Order) => void;
  onMaterialize: (row: TensorRow) => void;
  onGoTo?: (call: number) => void;
  /** The slot of the tensor whose history is drawn, and the way to choose another. */
  charted?: number;
  onChart?: (row: TensorRow) => void;
}

const NARROW = 800;

export function TensorTable({ listing, shown, screen, onOrder, onMaterialize, ...props }: Props) {
  const { onGoTo, charted, onChart } = props;
  const scroller = useScroller({ header: true });
  const rows = usePages("tensors", { listing }, scroller);
  const [, width] = useWidth(scroller.ref);
  const { report } = screen;
  const extent = report?.isWhole === false ? ", of the calls in this report" : "";
  const ofCall = listing.call !== null;
  const path: Column<TensorRow> = {
    name: "path",
    title: (row) => row.path,
    sticky: true,
    content: (row) => <PathLink path={row.path} onClick={() => onGoTo?.(row.call)} />,
  };
  const name: Column<TensorRow> = {
    ...words("name"),
    sticky: true,
    content: (row) =>
      onChart ? (
        <button
          type="button"
          class="tm-choice"
          title={`Draw it across ${screen.unit}s`}
          aria-pressed={row.slot === charted}
        >
          <bdi>{row.name}</bdi>
        </button>
      ) : (
        <bdi>{row.name}</bdi>
      ),
  };
  const source: Column<TensorRow> = {
    name: "from",
    title: ({ from }) => (from ? `Go to ${from.path}, which returned it` : ""),
    content: ({ from }) =>
      from && <PathLink path={from.label} onClick={() => onGoTo?.(from.call)} />,
  };
  const columns: Column<TensorRow>[] = ofCall
    ? [words("role"), name, source, ...CALL_COLUMNS]
    : [path, ...traceColumns(screen.unit, width < NARROW)];
  return (
    <Table
      label={ofCall ? "Tensors of the call" : "All tensors"}
      query={keyOf("tensors", listing)}
      rows={rows}
      scroller={scroller}
      columns={columns.filter((column) => !rows.page?.idle.includes(column.name))}
      sorting={{ order: listing, onOrder }}
      isCurrent={(row) => row.slot === shown}
      onPick={onChart}
      pinned={(row) =>
        (!report || report.pictures.some(({ slot }) => slot === row.slot)) && (
          <button
            type="button"
            class={classes(!row.kept && "tm-unkept")}
            title={report ? "Show the values" : hintFor(row, screen.replays)}
            onClick={() => onMaterialize(row)}
          >
            Materialize
          </button>
        )
      }
      footer={
        rows.total
          ? !ofCall && counted(rows.total, "tensor") + extent
          : `No tensors${ofCall ? "" : extent}.`
      }
    />
  );
}

function hintFor(row: TensorRow, replays: boolean): string {
  if (row.kept) return "Show the values, and put them in a new variable";
  if (replays && isRecomputable(row)) return "No copy was kept: run its step again to recompute it";
  return row.unread ?? "No copy was kept";
}
