import { keyOf } from "../channel";
import { Link, PathLink } from "../components/Link";
import { Activity } from "../components/Shell";
import { type Column, Table } from "../components/Table";
import { byteSize, classes, counted, duration, grouped, prefixed } from "../format";
import { usePages } from "../hooks/usePages";
import { useScroller } from "../hooks/useScroller";
import type { CostListing, CostRow, Costs } from "../protocol";
import "../styles/inspection.css";

interface Props {
  listing: CostListing;
  onChange: (change: Partial<CostListing>) => void;
  onGoTo: (call: number) => void;
}

type Measure = Exclude<keyof Costs, "calls" | "uncounted">;

const MEASURES: [Measure, string, (amount: number) => string, string][] = [
  ["seconds", "time", duration, "with the modules within it"],
  ["self_seconds", "own time", duration, "without the modules within it"],
  ["flops", "FLOPs", prefixed, "FLOPs of matrix products and convolutions"],
  ["parameters", "parameters", prefixed, "parameters, with a tied one counted once"],
  ["output_bytes", "output", byteSize, "bytes returned"],
  ["saved_bytes", "saved", byteSize, "bytes kept for the backward pass"],
];

/** What each module costs in the step on display. Opening it runs that step. */
export function CostPanel({ listing, onChange, onGoTo }: Props) {
  const scroller = useScroller({ header: true });
  const rows = usePages("costs", { listing }, scroller);
  const whole = rows.page?.whole;
  const path: Column<CostRow> = {
    name: "path",
    heading: "module",
    sticky: true,
    title: (row) => row.path,
    content: ({ call, label, depth }) => (
      <div style={{ paddingLeft: `${depth * 12}px` }}>
        {call === null ? label : <PathLink path={label} onClick={() => onGoTo(call)} />}
      </div>
    ),
  };
  const measures = whole ? MEASURES.filter(([name]) => name !== "saved_bytes" || whole[name]) : [];
  const columns: Column<CostRow>[] = [
    path,
    ...measures.map((measure) => share(measure, whole as Costs)),
    { name: "calls", numeric: true, content: (row) => grouped(row.calls) },
    { name: "type", content: (row) => row.type, title: (row) => row.type },
  ];
  const again = (
    <Link title="Run the step again" onClick={() => onChange({ round: listing.round + 1 })}>
      Measure again
    </Link>
  );
  return (
    <>
      <div class="tm-update tm-costs">
        {rows.problem ? null : !whole || rows.stale ? (
          <span class="tm-faint">
            <Activity text="Running the step again, with no tensor measured…" />
          </span>
        ) : (
          <span>{summaryOf(whole)}</span>
        )}
        <span class="tm-updates">{again}</span>
      </div>
      <Table
        label="Cost of each module"
        query={keyOf("costs", { ...listing, step: 0, round: 0 })}
        rows={rows}
        scroller={scroller}
        columns={columns}
        sorting={{ order: listing, onOrder: onChange }}
        footer={
          rows.problem ? false : rows.total ? footnote(whole) : "No module matches the filter."
        }
      />
    </>
  );
}

/** A figure, on a bar of its share of the whole step. */
function share([name, heading, text, meaning]: (typeof MEASURES)[number], whole: Costs) {
  const total = name === "output_bytes" ? 0 : whole[name === "self_seconds" ? "seconds" : name];
  const amount = (row: CostRow) => row[name] ?? 0;
  const part = (row: CostRow) => (total ? amount(row) / total : 0);
  const column: Column<CostRow> = {
    name,
    heading,
    numeric: true,
    style: (row) => classes("tm-share", !row[name] && "tm-faint"),
    content: (row) => (
      <div style={{ "--share": `${100 * part(row)}%` }}>
        {name === "flops" && row.uncounted.length > 0 && "> "}
        {text(amount(row))}
      </div>
    ),
    title: (row) =>
      `${text === duration ? duration(amount(row)) : grouped(amount(row))} ${meaning}` +
      (total ? `: ${(100 * part(row)).toFixed(1)}% of the whole` : ""),
  };
  return column;
}

function summaryOf({ seconds, flops, parameters, saved_bytes, uncounted }: Costs): string {
  return [
    `Forward pass in ${duration(seconds)}`,
    `${uncounted.length ? "over " : ""}${prefixed(flops)} FLOPs`,
    parameters < 1000 ? counted(parameters, "parameter") : `${prefixed(parameters)} parameters`,
    ...(saved_bytes ? [`${byteSize(saved_bytes)} saved for backward`] : []),
  ].join(" · ");
}

function footnote(whole?: Costs): string | false {
  const kernels = whole?.uncounted.join(" or ");
  return !!kernels && `> marks a lower bound: torch counts no FLOPs for ${kernels} on this device.`;
}
