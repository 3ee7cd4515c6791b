import { keyOf } from "../channel";
import { Activity } from "../components/Shell";
import { type Column, Table } from "../components/Table";
import { byteSize, counted } from "../format";
import { usePages } from "../hooks/usePages";
import { useScroller } from "../hooks/useScroller";
import type { CacheRow, Subject } from "../protocol";
import { SUMMARY } from "./tensorColumns";

interface Props {
  call: number;
  /** The tensor on display. */
  shown?: Subject["slot"];
  onMaterialize: (row: Subject) => unknown;
}

const COLUMNS: Column<CacheRow>[] = [
  {
    name: "name",
    sticky: true,
    style: () => "tm-entry",
    title: (row) => row.name,
    content: (row) => <bdi>{row.name}</bdi>,
  },
  { name: "shape", content: (row) => row.dtype + row.shape },
  ...SUMMARY,
];

/** The tensors inside the call's stateful arguments, as the call found them. */
export function CacheTable({ call, shown, onMaterialize }: Props) {
  const scroller = useScroller({ header: true });
  const rows = usePages("cache", { call }, scroller);
  const { page, total, problem } = rows;
  const idle = page?.idle ?? [];
  return (
    <>
      <p class="tm-count">
        {problem ? null : rows.stale ? (
          <Activity text="Running its step again…" />
        ) : page && total ? (
          `As the call found it: ${counted(total, "tensor")}, ${byteSize(page.bytes)}`
        ) : (
          "Its arguments held no cache when the call began."
        )}
      </p>
      <Table
        label="Cache of the call"
        query={keyOf("cache", { call })}
        rows={rows}
        scroller={scroller}
        columns={COLUMNS.filter(({ name }) => !idle.includes(name))}
        isCurrent={(row) => String(row.slot) === String(shown)}
        pinned={(row) => (
          <button
            type="button"
            title="Show the values, and put them in a new variable"
            onClick={() => onMaterialize(row)}
          >
            Materialize
          </button>
        )}
      />
    </>
  );
}
