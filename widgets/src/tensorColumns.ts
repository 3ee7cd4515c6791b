import { brief, exact, grouped } from "./format";
import type { TensorRow } from "./protocol";

export interface Column {
  name: string;
  numeric: boolean;
  text: (row: TensorRow) => string;
  title: (row: TensorRow) => string;
  style?: (row: TensorRow) => string;
}

function words(name: "path" | "type" | "role" | "name" | "shape" | "dtype" | "device"): Column {
  return { name, numeric: false, text: (row) => row[name], title: (row) => row[name] };
}

function statistic(name: "step" | "mean" | "std" | "min" | "max" | "norm"): Column {
  return {
    name,
    numeric: true,
    text: (row) => (name === "step" ? String(row.step) : brief(row[name])),
    title: (row) => (row[name] === null ? "" : exact(Number(row[name]))),
  };
}

function amount(name: "zeros" | "nan" | "inf"): Column {
  const alarming = name === "zeros" ? "" : "tm-bad";
  return {
    name,
    numeric: true,
    text: (row) => (row[name] === null ? "" : grouped(row[name])),
    title: () => "",
    style: (row) => (row[name] ? alarming : "tm-faint"),
  };
}

export const CALL_COLUMNS = [
  ...(["role", "name", "shape", "dtype"] as const).map(words),
  ...(["mean", "std", "min", "max"] as const).map(statistic),
  ...(["nan", "inf", "zeros"] as const).map(amount),
  statistic("norm"),
  words("device"),
];

export const TRACE_COLUMNS = [words("path"), statistic("step"), ...CALL_COLUMNS, words("type")];
