import { useState } from "preact/hooks";
import { words } from "../cells";
import { Link } from "../components/Link";
import { type Column, Table } from "../components/Table";
import { useAnswer } from "../hooks/useAnswer";
import { usePages } from "../hooks/usePages";
import { useScroller } from "../hooks/useScroller";
import type { Share, Spread } from "../protocol";
import { SUMMARY, TYPED_SHAPE } from "./tensorColumns";

interface Props {
  call: number;
  rank?: number;
  onGoTo: (call: number, rank: number) => void;
}

const SPREADS = {
  replicated: "replicated",
  sharded: "sharded",
  partial: "partial, to be reduced",
  local: "each rank has its own",
  unknown: "values not read",
};

/** One call on every rank: how each tensor is spread, and what each rank has of the chosen one. */
export function AcrossPanel({ call, ...props }: Props) {
  const { value: details } = useAnswer("call", { call });
  const scroller = useScroller({ header: true });
  const rows = usePages("across", { call }, scroller);
  const [picked, pick] = useState<number | null>(null);
  if (picked === null && rows.at(0)) pick(rows.at(0)?.tensor ?? null);
  const columns: Column<Spread>[] = [
    words("role"),
    {
      name: "name",
      title: (row) => row.name,
      content: (row) => <Link onClick={() => pick(row.tensor)}>{row.name}</Link>,
    },
    { name: "spread", content: (row) => SPREADS[row.spread] },
    {
      name: "copies",
      content: ({ spread, disagreeing }) =>
        disagreeing ? `differ on ${disagreeing}` : spread === "replicated" && "identical",
      title: (row) => row.disagreeing,
      style: (row) => row.disagreeing !== "" && "tm-bad",
    },
  ];
  return (
    <section class="tm-call" aria-label="Selected call across ranks">
      <div class="tm-call-head">
        <div class="tm-title">
          <strong>{details?.name}</strong>
          <span class="tm-faint">
            {rows.ready || rows.problem ? "on every rank" : "Opening the ranks…"}
          </span>
        </div>
        {rows.page?.absent && <div class="tm-bad">It was not called on {rows.page.absent}.</div>}
      </div>
      <div class="tm-spreads">
        <Table
          label="Tensors across ranks"
          query=""
          rows={rows}
          scroller={scroller}
          columns={columns}
          isCurrent={(row) => row.tensor === picked}
          footer={rows.total === 0 && "No tensors."}
        />
      </div>
      {picked !== null && <Shares call={call} tensor={picked} {...props} />}
    </section>
  );
}

function Shares({ call, tensor, rank, onGoTo }: Props & { tensor: number }) {
  const scroller = useScroller({ header: true });
  const rows = usePages("shares", { call, tensor }, scroller);
  const named: Column<Share> = {
    name: "rank",
    content: (row) => (
      <>
        <Link aria-label={`Go to rank ${row.rank}`} onClick={() => onGoTo(row.call, row.rank)}>
          {row.rank}
        </Link>{" "}
        {row.disagrees && <span class="tm-badge tm-bad">differs</span>}
        {row.rank === rank && <span class="tm-badge">shown</span>}
      </>
    ),
  };
  return (
    <Table
      label="Each rank's values"
      query={String(tensor)}
      rows={rows}
      scroller={scroller}
      columns={[named, TYPED_SHAPE, ...SUMMARY]}
    />
  );
}
