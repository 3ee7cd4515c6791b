/** What the kernel answers. The handlers are listed in `notebook/service.py`. */

export interface Requests {
  tree: [{ view: View; page: number }, Page<Line>];
  reveal: [{ view: View; call: number }, Place];
  step: [{ view: View; selected: number | null; step: number }, Place];
  call: [{ call: number }, CallDetails];
  stack: [{ call: number }, { frames: Frame[] }];
  tensors: [{ listing: Listing; page: number }, Page<TensorRow>];
  magnitudes: [{ step: number | null }, { points: Point[] }];
  gradients: [{ step: number | null }, { points: Point[] }];
  dataframe: [{ listing: Listing }, { variable: string; rows: number }];
  csv: [{ listing: Listing }, Download];
  materialize: [{ slot: number }, Materialized];
  tile: [{ slot: number } & TileQuery, TileReply];
  safetensors: [{ slot: number }, Download];
  chunk: [{ ticket: string }, { done: boolean; buffers: DataView[] }];
}

export const PAGE_ROWS = 50;

/** `null` is unknown. An infinity is spelled out, since JSON has none. */
export type Figure = number | "Infinity" | "-Infinity" | null;

export interface Page<Row> {
  total: number;
  rows: Row[];
}

export interface Answer {
  request: string;
  parameters: unknown;
  result: unknown;
}

export interface Screen {
  verdict: string;
  tone: "healthy" | "troubled" | "neutral";
  findings: Finding[];
  moreFindings: number;
  notices: string[];
  totals: string;
  steps: { first: number; last: number } | null;
  hasGradients: boolean;
  place: Place;
  answers: Answer[];
}

export interface Finding {
  call: number | null;
  message: string;
}

export interface View {
  step: number;
  prune: boolean;
  filter: string;
  open: number[];
  unfolded: number[];
}

export interface Place {
  view: View;
  selected: number | null;
  /** Where in the tree the selected call is, if it shows. */
  line: number | null;
}

/** What a tree needs of a line in order to lay it out and move through it. */
export interface TreeNode {
  depth: number;
  /** The position of the line that this one came out of, or -1. */
  parent: number;
  expandable: boolean;
  expanded: boolean;
}

interface LineBase extends TreeNode {
  call: number;
  label: string;
  type: string;
  nonFinite: boolean;
}

export interface CallLine extends LineBase {
  kind: "module" | "op";
  weights: string;
  output: string;
  summary: string;
  std: Figure;
  /** The value of an output with one element, such as a loss. */
  single: Figure;
  counts: string;
  culprit: boolean;
  holdsCulprit: boolean;
  ending: "raised" | "caught" | "interrupted" | null;
  opaque: boolean;
}

export interface FoldLine extends LineBase {
  kind: "fold";
  last: number;
  count: number;
  strip: { height: Figure; nonFinite: boolean }[];
}

export type Line = CallLine | FoldLine;

export interface Frame {
  place: string;
  file: string;
  function: string;
  code: string;
}

export interface CallDetails {
  call: number;
  name: string;
  kind: "module" | "op";
  type: string;
  qualifiedName: string;
  step: number;
  training: boolean;
  opaque: boolean;
  inferred: boolean;
  error: string | null;
  arguments: [string, string][];
  settings: [string, string][];
  source: Frame | null;
}

export interface Order {
  sort: string | null;
  descending: boolean;
}

export interface Listing extends Order {
  call: number | null;
  text: string;
}

export interface TensorRow {
  slot: number;
  call: number;
  path: string;
  type: string;
  step: number;
  role: string;
  name: string;
  shape: string;
  dtype: string;
  device: string;
  mean: Figure;
  std: Figure;
  min: Figure;
  max: Figure;
  norm: Figure;
  zeros: number | null;
  nan: number | null;
  inf: number | null;
  kept: boolean;
  /** Why the values were never read. */
  unread: string | null;
}

export interface Point {
  call: number;
  step: number;
  label: string;
  /** `null` where `nonFinite` says what was there instead. */
  height: number | null;
  std: Figure;
  nonFinite: string;
}

export interface Distribution {
  low: number;
  high: number;
  counts: number[];
  oneValueEach: boolean;
  nan: number;
  inf: number;
  firstNan: number[] | null;
  firstInf: number[] | null;
}

export interface Materialized {
  slot: number;
  variable: string;
  code: string | null;
  shape: number[];
  /** `null` if there is nothing to draw. */
  histogram: Distribution | null;
  remark: string;
}

export interface Span {
  axis: number | null;
  start: number;
  stop: number;
  cells: number;
}

export interface TileQuery {
  index: number[];
  rows: Span;
  columns: Span;
}

export interface TileReply {
  height: number;
  width: number;
  rowBlock: number;
  columnBlock: number;
  kind: "float32" | "float64" | "int64" | "uint64" | "bool" | "complex128";
  buffers: DataView[];
}

export interface Download {
  ticket: string;
  name: string;
}
