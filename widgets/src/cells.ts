/** Columns that several tables have. What is unknown shows as a dash, never as a number. */

import type { Column } from "./components/Table";
import { brief, exact, grouped } from "./format";
import type { Count, Figure } from "./protocol";

export function words<Name extends string>(name: Name): Column<Record<Name, string>> {
  return { name, content: (row) => row[name], title: (row) => row[name] };
}

export function figure<Name extends string>(
  name: Name,
  heading?: string,
): Column<Record<Name, Figure>> {
  return {
    name,
    heading,
    numeric: true,
    content: (row) => brief(row[name]) || "–",
    title: (row) => (row[name] === null ? "Not known" : exact(Number(row[name]))),
    style: (row) => row[name] === null && "tm-faint",
  };
}

export function amount<Name extends string>(name: Name): Column<Record<Name, Count>> {
  const text = (count: Count) => (typeof count === "number" ? grouped(count) : (count ?? "–"));
  return {
    name,
    numeric: true,
    content: (row) => text(row[name]),
    title: (row) => (row[name] === null ? "Not known" : ""),
    style: (row) => (row[name] ? name !== "zeros" && "tm-bad" : "tm-faint"),
  };
}

export function whole<Name extends string>(name: Name): Column<Record<Name, number>> {
  return { name, numeric: true, content: (row) => row[name] };
}
