import { useState } from "preact/hooks";
import { figure } from "../cells";
import { keyOf } from "../channel";
import { CurveChart } from "../components/CurveChart";
import { Link, PathLink } from "../components/Link";
import { type Column, Table, UNSORTED } from "../components/Table";
import { brief, classes, counted, exact, grouped } from "../format";
import { useAnswer } from "../hooks/useAnswer";
import { usePages } from "../hooks/usePages";
import { useScroller } from "../hooks/useScroller";
import type { ParameterRow, Remark, Screen, Update, View } from "../protocol";

interface Props {
  screen: Screen;
  view: View;
  onStep: (step: number) => void;
}

const ESTIMATE = "An estimate, from a sample of its elements";

/** The parameters in the iteration on display, and below them the history of the chosen one. */
export function ParameterPanel({ screen, view, onStep }: Props) {
  const [order, setOrder] = useState(UNSORTED);
  const [picked, pick] = useState<ParameterRow>();
  const scroller = useScroller({ header: true });
  const listing = { step: view.step, text: view.filter, ...order };
  const rows = usePages("parameters", { listing }, scroller);
  if (!picked && rows.at(0)) pick(rows.at(0));
  const { page, stale } = rows;
  const path: Column<ParameterRow> = {
    name: "path",
    heading: "parameter",
    title: (row) => row.path,
    sticky: true,
    content: (row) => <PathLink path={row.path} onClick={() => pick(row)} />,
  };
  return (
    <>
      {page && (
        <div class={classes("tm-update", stale && "tm-stale")}>
          <span>{counted(page.total, "parameter")}</span>
          {page.remarks.map(({ count, ...remark }) => (
            <Badge key={remark.remark + remark.tone} {...remark} count={count} />
          ))}
          <span class="tm-faint tm-updates">{page.updates.map(updateText).join("; ")}</span>
          {!stale && page.step !== view.step && (
            <span class="tm-stand-in">
              The parameters of {screen.unit} {grouped(view.step)}{" "}
              {screen.report ? "are not in this report" : "were not kept"}. These are those of{" "}
              <Link onClick={() => onStep(page.step)}>
                {screen.unit} {grouped(page.step)}
              </Link>
              .
            </span>
          )}
        </div>
      )}
      <Table
        label="Parameters"
        query={keyOf("parameters", { ...listing, step: 0 })}
        rows={rows}
        scroller={scroller}
        columns={[path, ...COLUMNS]}
        sorting={{ order, onOrder: setOrder }}
        isCurrent={(row) => row.parameter === picked?.parameter}
        onPick={pick}
        footer={rows.total === 0 && "No parameter matches the filter."}
      />
      {picked && screen.hasCurves && <History {...{ screen, view, onStep, picked }} />}
    </>
  );
}

function History({ screen, view, onStep, picked }: Props & { picked: ParameterRow }) {
  const { value, stale, problem } = useAnswer("parameter", { parameter: picked.parameter });
  const chart = (name: "norm" | "grad_norm" | "update_ratio", title: string, absence?: string) => (
    <CurveChart
      title={title}
      measure={name}
      unit={screen.unit}
      curves={value && !problem ? [value[name]] : []}
      span={[screen.steps?.first ?? 0, screen.steps?.last ?? 0]}
      current={view.step}
      onPick={(step) => onStep(step)}
      stale={stale}
      absence={problem ?? (value ? absence : "")}
      height={36}
    />
  );
  return (
    <section class="tm-history" aria-label="History of the parameter">
      <strong>{picked.path}</strong>
      <div class="tm-charts">
        {chart("norm", "Its norm")}
        {chart("grad_norm", "Its gradient's norm", "No gradient")}
        {chart("update_ratio", `Its update ratio${picked.estimated ? ", estimated" : ""}`)}
      </div>
    </section>
  );
}

function Badge({ remark, tone, count }: Remark & { count?: number }) {
  if (!remark) return null;
  return (
    <span class={`tm-badge tm-${tone}`}>
      {remark}
      {count !== undefined && `: ${grouped(count)}`}
    </span>
  );
}

function updateText({ optimizer, loss, lr, grad_norm, skipped }: Update): string {
  const figures = Object.entries({ loss, lr, "gradient norm": grad_norm })
    .filter(([, value]) => value !== null)
    .map(([name, value]) => `${name} ${brief(value)}`);
  return `${optimizer}: ${[...figures, ...(skipped ? ["skipped"] : [])].join(", ")}`;
}

function flag(name: "requires_grad" | "in_optimizer"): Column<ParameterRow> {
  return {
    name,
    content: (row) => (row[name] ? "yes" : "no"),
    style: (row) => row[name] && "tm-faint",
  };
}

const COLUMNS: Column<ParameterRow>[] = [
  { name: "remark", content: (row) => <Badge remark={row.remark} tone={row.tone} /> },
  figure("norm"),
  {
    ...figure("grad_norm"),
    title: ({ grad_norm }) => (grad_norm === null ? "No gradient" : exact(Number(grad_norm))),
  },
  {
    ...figure("update_ratio"),
    content: ({ update_ratio, estimated }) =>
      update_ratio === null ? "–" : `${estimated ? "≈" : ""}${brief(update_ratio)}`,
    title: (row) =>
      row.estimated && row.update_ratio !== null
        ? ESTIMATE
        : (figure("update_ratio").title?.(row) ?? ""),
  },
  flag("in_optimizer"),
  flag("requires_grad"),
  { name: "numel", numeric: true, content: (row) => grouped(row.numel) },
];
