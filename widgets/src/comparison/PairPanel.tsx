import { Problem } from "../components/Problem";
import { Table } from "../components/Table";
import { classes } from "../format";
import { useAnswer } from "../hooks/useAnswer";
import { type Rows, usePages } from "../hooks/usePages";
import { useScroller } from "../hooks/useScroller";
import { isKept, METRICS_COLUMNS } from "./metricsColumns";
import { type Chosen, type MetricsRow, SIDES, type SideCall } from "./protocol";
import { StatusBadge } from "./StatusBadge";

interface Props {
  call: number;
  /** The row whose heatmaps are on display. */
  shown?: number;
  /** In a report, the only rows that have heatmaps. */
  pictures?: Chosen[];
  onShow: (chosen: Chosen) => void;
}

const MOST_REASONS = 3;

/** Why the rows of the first page have their results, where their numbers do not tell. */
function reasons(rows: Rows<MetricsRow>): string {
  const sentences: string[] = [];
  for (let position = 0; sentences.length < MOST_REASONS; position++) {
    const row = rows.at(position);
    if (!row) break;
    const name = `${row.role === "grad" ? "gradient of " : ""}${row.reference?.name}`;
    if (row.reason) sentences.push(`${name} (${row.state}): ${row.reason}.`);
  }
  return sentences.join(" ");
}

/** The selected pair of calls, and how each pair of their tensors compares. */
export function PairPanel({ call, shown, pictures, onShow }: Props) {
  const { value: pair, stale, problem } = useAnswer("pair", { call });
  const scroller = useScroller({ header: true });
  const rows = usePages("metrics", { call }, scroller);
  const heatmaps = (tensors: MetricsRow) =>
    (!pictures || pictures.some((one) => one.tensors.row === tensors.row)) && (
      <button
        type="button"
        class={classes(!isKept(tensors) && "tm-unkept")}
        title={
          isKept(tensors)
            ? "Show both and their difference"
            : "No copy was kept: try to recompute it"
        }
        onClick={() => pair && !stale && !rows.stale && onShow({ call: pair.reference, tensors })}
      >
        Heatmaps
      </button>
    );
  return (
    <section class="tm-call" aria-label="Selected pair">
      <Problem text={problem} />
      {pair && (
        <div class={classes("tm-call-head tm-sides", stale && "tm-stale")}>
          {SIDES.map((side) => (
            <>
              <span class="tm-faint">{side}</span>
              <Named call={pair[side]} />
            </>
          ))}
          <StatusBadge status={pair.status} first={pair.first} />
        </div>
      )}
      <Table
        label="Tensors of the pair"
        query={String(call)}
        rows={rows}
        scroller={scroller}
        columns={METRICS_COLUMNS}
        isCurrent={({ row }) => row === shown}
        pinned={heatmaps}
        footer={rows.total === 0 ? "No tensors were paired." : reasons(rows)}
      />
    </section>
  );
}

function Named({ call }: { call: SideCall | null }) {
  if (!call) return <span class="tm-faint">has no such call</span>;
  return (
    <div class="tm-title">
      <strong>{call.name}</strong>
      <span class="tm-faint" title={call.source?.code}>
        {call.type}
        {call.source && ` · ${call.source.place}`}
      </span>
    </div>
  );
}
