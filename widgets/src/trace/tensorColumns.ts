import { amount, figure, whole, words } from "../cells";
import type { Column } from "../components/Table";
import type { Summary, TensorRow } from "../protocol";

type Columns = Column<TensorRow>[];

export const TYPED_SHAPE: Column<TensorRow> = {
  name: "shape",
  content: (row) => row.dtype + row.shape,
  title: (row) => `${row.device} ${row.dtype}${row.shape}`,
};

export const SUMMARY: Column<Summary>[] = [
  ...(["mean", "std", "min", "max"] as const).map((name) => figure(name)),
  ...(["nan", "inf", "zeros"] as const).map(amount),
  figure("norm"),
];

/** Each table begins with columns of its own. */
export const CALL_COLUMNS: Columns = [
  TYPED_SHAPE,
  ...(["placements", "device"] as const).map(words),
  ...SUMMARY,
];

/** In a narrow table the numbers come early, so that they are in sight beside the path. */
export function traceColumns(unit: string, isNarrow: boolean): Columns {
  const step = { ...whole("step"), heading: unit };
  const names = (["role", "name"] as const).map(words);
  const types = (["shape", "dtype", "placements"] as const).map(words);
  const rest = (["device", "type"] as const).map(words);
  return isNarrow
    ? [...names, ...SUMMARY, step, ...types, ...rest]
    : [step, ...names, ...types, ...SUMMARY, ...rest];
}

/** Whether a trace that replays would get it by running its step again. */
export function isRecomputable({ kept, unread, role }: TensorRow): boolean {
  return !kept && unread === null && role !== "grad";
}
