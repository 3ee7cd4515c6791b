/**
 * What the kernel answers. The handlers are listed in `services/trace_service.py`.
 * Throughout, a `step` is what the stepper counts. In a training loop, that is an iteration.
 */

/** Both widgets use the first three. */
export interface TraceRequests {
  tree: [{ view: View; page: number }, Page<Line>];
  reveal: [{ view: View; call: number }, Place];
  step: [{ view: View; selected: number | null; step: number }, Place];
  call: [{ call: number }, CallDetails];
  stack: [{ call: number }, { frames: Frame[] }];
  tensors: [{ listing: Listing; page: number }, Page<TensorRow> & { idle: string[] }];
  program: [{ call: number }, { source: string }];
  zoom: [{ call: number }, Screen];
  unzoom: [{ ticket: string }, object];
  rank: [{ rank: number; origin: number; view: View; selected: number | null }, Screen];
  across: [{ call: number; page: number }, Page<Spread> & { absent: string }];
  shares: [{ call: number; tensor: number; page: number }, Page<Share>];
  folder: [object, { folder: string; within: string }];
  save: [{ folder: string; replace: boolean }, { path: string; saved: boolean }];
  magnitudes: [{ step: number | null }, { points: Point[] }];
  gradients: [{ step: number | null }, { points: Point[] }];
  updates: [{ span: Range | null }, { loss: Curve[]; gradNorm: Curve[]; moreOptimizers: number }];
  history: [{ call: number; tensor: TensorName | null }, History];
  parameters: [{ listing: Order & { step: number; text: string }; page: number }, ParameterPage];
  parameter: [{ parameter: number }, Record<"norm" | "grad_norm" | "update_ratio", Curve>];
  cache: [{ call: number; page: number }, Page<CacheRow> & { bytes: number; idle: string[] }];
  costs: [{ listing: CostListing; page: number }, Page<CostRow> & { whole: Costs }];
  /** Without a listing, these two give the parameters. */
  dataframe: [{ listing: Listing | CostListing | null }, { variable: string; rows: number }];
  csv: [{ listing: Listing | CostListing | null }, Download];
  materialize: [{ slot: Slot }, Materialized];
  tile: [{ slot: Slot } & TileQuery, TileReply];
  stepTokens: [{ page: number }, { rows: { step: number; text: string; returned: Token }[] }];
  safetensors: [{ slot: Slot }, Download];
  /** Of either widget. */
  report: [object, Download];
  chunk: [{ ticket: string }, { done: boolean; buffers: DataView[] }];
}

export const PAGE_ROWS = 50;

/** `null` is unknown. NaN and the infinities are spelled out, since JSON has none. */
export type Figure = number | "NaN" | "Infinity" | "-Infinity" | null;

export type Range = [number, number];

/** `"some"` is above zero, but by how much is unknown. */
export type Count = number | "some" | null;

export interface Page<Row> {
  total: number;
  rows: Row[];
}

export interface Answer {
  request: string;
  parameters: unknown;
  result: unknown;
}

/** The first screen of any of our widgets. */
export interface Opening {
  verdict: string;
  /** `partial`: nothing is wrong in what was looked at, which is not the whole run. */
  tone: "healthy" | "partial" | "troubled" | "neutral";
  /** The warnings too. */
  findings: Finding[];
  /** Whether the verdict tells of the first of them. */
  leads: boolean;
  /** Sentences on those that are left out. */
  more: string[];
  unit: "step" | "iteration";
  notices: string[];
  totals: string;
  steps: { first: number; last: number } | null;
  place: Place;
  answers: Answer[];
  /** Goes with every request, and says what it is about. */
  scope: { zoom?: string; rank?: number };
  report?: ReportContents<unknown>;
}

/** What a report holds of one screen. `Subject` is what a picture is opened by. */
export interface ReportContents<Subject> {
  pictures: Subject[];
  /** Whether it has every call. */
  isWhole: boolean;
  ranks: number[];
}

export interface Screen extends Opening {
  report?: ReportContents<TensorRow>;
  /** Whether its steps are those of a generation, and have tokens. */
  generates: boolean;
  hasGradients: boolean;
  hasOperators: boolean;
  /** Whether weights were updated in more than one step. */
  hasCurves: boolean;
  hasParameters: boolean;
  marks: Mark[];
  /** Whether its calls can be run again. */
  replays: boolean;
  ranks: { saved: number[]; worldSize: number } | null;
}

export interface Finding {
  call: number | null;
  /** The rank that `call` is on, in a trace of several. */
  rank?: number;
  headline: string;
  /** Further lines, or nothing. */
  details: string;
  /** Whether running the call again can show it. */
  forward: boolean;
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
  /** If no call of the view's step was kept: the steps before and after it that have some. */
  nearest: number[] | null;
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
}

export interface Single extends LineBase {
  kind: "module" | "op";
  jump: Jump | null;
}

/** How a call's largest magnitude differs from that of the repeat before it. */
export interface Jump {
  before: number;
  after: number;
  /** It is in a call below this one, which `text` names. */
  inside: boolean;
  text: string;
}

export interface Folded extends LineBase {
  kind: "fold";
  last: number;
  count: number;
  /** `max 41 to 96`, or nothing. */
  extent: string;
}

/** Stands for the calls that a report left out. */
export interface Gap extends LineBase {
  kind: "gap";
}

export type Line = Single | Folded | Gap;

export interface CallLine extends Single {
  nonFinite: boolean;
  weights: string;
  output: string;
  summary: string;
  std: Figure;
  /** The value of an output with one element, such as a loss. */
  single: Figure;
  counts: string;
  /** The worst that its first output holds. */
  worst: "NaN" | "Inf" | "-Inf" | null;
  culprit: boolean;
  holdsCulprit: boolean;
  /** The sentence of a warning about this call. */
  warning: string | null;
  holdsWarning: boolean;
  /** Of an outermost call in a training loop: `eval` or `no grad`, and `2 of 4`, or nothing. */
  mode: string;
  ordinal: string;
  ending: "raised" | "caught" | "interrupted" | null;
  opaque: boolean;
}

export interface FoldLine extends Folded {
  strip: { height: Figure; nonFinite: boolean }[];
}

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
  /** Whether to offer its attention weights, and its cache. */
  attends: boolean;
  hasCache: boolean;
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
  /** Of a DTensor: `Shard(0) of [16, 8]`. */
  placements: string;
  mean: Figure;
  std: Figure;
  min: Figure;
  max: Figure;
  norm: Figure;
  zeros: Count;
  nan: Count;
  inf: Count;
  kept: boolean;
  /** Why the values were never read. */
  unread: string | null;
  /** Of an input: the call that returned it. */
  from: { call: number; path: string; label: string } | null;
}

/** A tensor that a run of its step gives: a call's attention, or by name a part of its cache. */
export interface Derived {
  slot: [call: number, name: string | null];
  path: string;
  name: string;
  step: number;
}

/** What Materialize opens. */
export type Subject = TensorRow | Derived;

export type Slot = Subject["slot"];

export type Summary = Pick<
  TensorRow,
  "mean" | "std" | "min" | "max" | "norm" | "zeros" | "nan" | "inf"
>;

export type CacheRow = Derived & Summary & Pick<TensorRow, "shape" | "dtype">;

export interface CostListing extends Order {
  step: number;
  text: string;
  prune: boolean;
  /** How often the user has asked to measure again. */
  round: number;
}

export interface Costs {
  calls: number;
  seconds: number;
  self_seconds: number;
  flops: number;
  parameters: number;
  output_bytes: number;
  saved_bytes: number | null;
  /** The kinds of kernel that ran, and whose FLOPs torch does not count. */
  uncounted: string[];
}

export interface CostRow extends Costs {
  /** The first of its calls, if that was recorded. */
  call: number | null;
  path: string;
  label: string;
  type: string;
  depth: number;
}

/** One tensor of a call, over all ranks. */
export interface Spread {
  tensor: number;
  role: string;
  name: string;
  spread: "replicated" | "sharded" | "partial" | "local" | "unknown";
  /** `ranks 1 and 3`, or nothing. */
  disagreeing: string;
}

/** What one rank has of it. */
export interface Share extends TensorRow {
  rank: number;
  disagrees: boolean;
}

export interface Point {
  call: number;
  step: number;
  /** Of the call. */
  name: string;
  label: string;
  /** `null` where `nonFinite` says what was there instead. */
  height: number | null;
  std: Figure;
  nonFinite: string;
  /** Names a colour in the styles. */
  tone?: string;
}

export interface Curve {
  name?: string;
  points: CurvePoint[];
}

export interface CurvePoint {
  step: number;
  value: Figure;
  call?: number;
  note?: string;
  skipped?: boolean;
  /** The trace lacks figures between the last point and this one. */
  gap?: boolean;
}

/** A finding or a warning, where it first shows. */
export interface Mark {
  step: number;
  call: number | null;
  text: string;
  isWarning: boolean;
}

export type TensorName = Pick<TensorRow, "role" | "name">;

export type History =
  | { tensor: null }
  | {
      tensor: TensorName & { slot: number };
      measure: string;
      curve: Curve;
    };

/** Why a parameter does not learn, or nothing. */
export interface Remark {
  remark: string;
  tone: "bad" | "odd" | "plain";
}

export interface ParameterRow extends Remark {
  parameter: number;
  path: string;
  numel: number;
  requires_grad: boolean;
  in_optimizer: boolean;
  norm: Figure;
  /** `null` if it has no gradient. */
  grad_norm: Figure;
  update_ratio: Figure;
  /** Whether `update_ratio` comes from a sample. */
  estimated: boolean;
}

export interface Update {
  optimizer: string;
  loss: Figure;
  lr: Figure;
  grad_norm: Figure;
  skipped: boolean;
}

export interface ParameterPage extends Page<ParameterRow> {
  /** The nearest to the one that was asked for, among those whose parameters were kept. */
  step: number;
  updates: Update[];
  remarks: (Remark & { count: number })[];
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
  masked: number;
  firstMasked: number[] | null;
  /** Values at or below it are masked out. */
  floor: Figure;
  /** The value that masks. */
  fill: Figure;
  /** Nine in ten of the nonzero magnitudes are no larger. */
  typical: number;
  /** The largest element of each of the largest channels, in descending order. */
  largest: { index: number[]; value: number }[];
}

/** How a tensor is first drawn. Each number is an axis. */
export interface Layout extends Record<"rows" | "columns" | "grid" | "channel", number | null> {
  /** It could be red, green and blue. */
  colour: number | null;
  coloured: boolean;
  /** Such as `head` or `token`, or nothing. */
  names: string[];
}

export interface Overview {
  /** `null` in a host that lets no widget make a variable. */
  variable: string | null;
  shape: number[];
  /** `null` if there is nothing to draw. */
  histogram: Distribution | null;
  layout: Layout | null;
  remark: string;
}

export interface Materialized extends Overview {
  slot: Slot;
  code: string | null;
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
  floor: Figure;
  colour: number | null;
  /** A map for each of these positions, which if `sorted` count from the largest magnitude down. */
  grid: { axis: number; start: number; stop: number; sorted: boolean } | null;
}

/** `null` is unknown. */
export type Token = string | null;

export interface Tokens {
  /** The one that holds the tokenizer, unless the user has named it. */
  variable: string;
  /** One for each position in sight. */
  rows: Token[] | null;
  columns: Token[] | null;
  /** Of a tensor of ids. */
  cells?: Token[][];
  /** Of logits: for the last rows in sight, the likeliest tokens. */
  predictions?: { position: number; top: { id: number; text: Token; share: number }[] }[];
}

export interface TileReply {
  height: number;
  width: number;
  rowBlock: number;
  columnBlock: number;
  /** One for each plane: a tensor, a colour, or a side of a comparison. */
  kinds: ("float32" | "float64" | "int64" | "uint64" | "bool" | "complex128")[];
  /** Those of a grid's maps along its axis. */
  positions: number[];
  tokens?: Tokens;
  /** The planes, and then how far down and across within its cell each element lies. */
  buffers: DataView[];
}

export interface Download {
  ticket: string;
  name: string;
}
