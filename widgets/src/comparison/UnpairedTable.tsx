import { whole, words } from "../cells";
import { Link } from "../components/Link";
import { type Column, Table } from "../components/Table";
import { usePages } from "../hooks/usePages";
import { useScroller } from "../hooks/useScroller";
import type { UnpairedRow } from "./protocol";

interface Props {
  unit: string;
  onGoTo: (call: number) => void;
}

export function UnpairedTable({ unit, onGoTo }: Props) {
  const scroller = useScroller({ header: true });
  const rows = usePages("unpaired", {}, scroller);
  const columns: Column<UnpairedRow>[] = [
    { ...words("side"), heading: "only in" },
    {
      name: "path",
      sticky: true,
      title: (row) => row.name,
      content: ({ side, name, call }) =>
        side === "candidate" ? name : <Link onClick={() => onGoTo(call)}>{name}</Link>,
    },
    words("type"),
    { name: "source", content: (row) => row.source?.place, title: (row) => row.source?.code ?? "" },
    { ...whole("step"), heading: unit },
  ];
  return (
    <Table
      label="Unpaired calls"
      query=""
      rows={rows}
      scroller={scroller}
      columns={columns}
      footer={rows.total ? "rename= pairs calls by their paths." : "Every call has a counterpart."}
    />
  );
}
