/** Pages, sorts and filters the lists of a report, as the kernel does those of a widget. */

import { type Order, PAGE_ROWS, type Page, type TensorRow } from "../protocol";

const ROLES = ["input", "output", "parameter", "buffer", "grad"];
const NATURAL = new Intl.Collator("en", { numeric: true });
const SPELLED = { f: "float", bf: "bfloat", c: "complex", u: "uint", i: "int" };

export function pageOf<Row, List extends { rows: Row[] }>(list: List, page: number): Page<Row> {
  const rows = list.rows.slice(page * PAGE_ROWS, (page + 1) * PAGE_ROWS);
  return { ...list, total: list.rows.length, rows };
}

/** Whether every word is in one of `terms` or fits it as a glob, or begins one of `starts`. */
export function matches(text: string, terms: string[], starts: string[] = []): boolean {
  return text
    .toLowerCase()
    .split(/\s+/)
    .every((word) => {
      const escaped = word.replace(/[^\w*?]/g, "\\$&").replace(/\*+/g, ".*");
      const glob = new RegExp(`^${escaped.replaceAll("?", ".")}$`, "i");
      const fits = (term: string) => term.toLowerCase().includes(word) || glob.test(term);
      return terms.some(fits) || starts.some((term) => term.startsWith(word));
    });
}

export function tensorMatches(text: string, row: TensorRow, terms: string[]): boolean {
  const spelled = row.dtype.replace(/^[a-z]+(?=\d)/, (short) => SPELLED[short as "f"] ?? short);
  return matches(text, [...terms, row.name], [row.role, row.dtype, spelled]);
}

/** Empty cells come last in both directions, and equal ones keep their order. */
export function sorted<Row extends object>(rows: Row[], { sort, descending }: Order): Row[] {
  if (sort === null) return rows;
  const keyed = rows.map((row) => ({ row, key: keyFor(sort, row[sort as keyof Row]) }));
  keyed.sort(({ key: a }, { key: b }) => {
    if (a === null || b === null) return Number(a === null) - Number(b === null);
    const order = typeof a === "string" ? NATURAL.compare(a, String(b)) : Math.sign(a - Number(b));
    return (descending ? -order : order) || 0;
  });
  return keyed.map(({ row }) => row);
}

function keyFor(column: string, cell: unknown): string | number | null {
  if (cell === null || cell === undefined) return null;
  if (typeof cell === "object") return (cell as { call: number }).call;
  if (typeof cell !== "string") return Number(cell);
  if (column === "role") return ROLES.indexOf(cell);
  if (column === "shape") return (cell.match(/\d+/g) ?? []).reduce((a, b) => a * Number(b), 1);
  if (/^(path|name|type)$/.test(column)) return cell;
  // A number that JSON cannot hold is spelled out.
  const spelled = { NaN: null, Infinity: Infinity, "-Infinity": -Infinity, some: 0.5 };
  return cell in spelled ? spelled[cell as "some"] : cell;
}
