/** What the kernel answers about a comparison: see `services/comparison_service.py`. */

import type {
  Figure,
  Folded,
  Frame,
  Opening,
  Overview,
  Page,
  Point,
  ReportContents,
  Single,
  TileQuery,
  TileReply,
} from "../protocol";

/** A `call` is the reference's. */
export interface ComparisonRequests {
  errors: [{ step: number | null }, { points: Point[] }];
  pair: [{ call: number }, Pair];
  metrics: [{ call: number; page: number }, Page<MetricsRow>];
  unpaired: [{ page: number }, Page<UnpairedRow>];
  sensitivity: [{ measure: boolean }, Sensitivity];
  difference: [{ row: number }, Difference];
  differenceTile: [{ row: number; side: Side | "difference" } & TileQuery, TileReply];
}

export const SIDES = ["reference", "candidate"] as const;
export type Side = (typeof SIDES)[number];

/** A pair of tensors to draw. */
export interface Chosen {
  call: SideCall;
  tensors: MetricsRow;
}

export interface ComparisonScreen extends Opening {
  report?: ReportContents<Chosen>;
  unpaired: number;
  hasSensitivity: boolean;
}

export interface Measured {
  /** The largest relative error of an output. */
  error: Figure;
  /** It rests on summaries, not on the elements. */
  estimated: boolean;
}

export interface Judgement extends Measured {
  status: "unpaired" | "uncompared" | "agrees" | "harmless" | "inherits" | "diverges";
  first: boolean;
}

/** `partner` is the candidate's name for the call, if that is another. */
export type PairLine = (Single & Judgement & { partner: string }) | (Folded & Measured);

export interface SideCall {
  call: number;
  name: string;
  type: string;
  step: number;
  source: Frame | null;
}

export interface Pair extends Judgement {
  reference: SideCall;
  candidate: SideCall | null;
}

export interface UnpairedRow extends SideCall {
  side: Side;
}

export interface LayerHarm extends SideCall {
  output_effect: Figure;
  added_error: Figure;
  /** Why it has no figures. */
  problem: string;
}

/** `step` is `null` until it has been measured. */
export interface Sensitivity {
  step: number | null;
  rows: LayerHarm[];
}

export interface SideTensor {
  name: string;
  type: string;
  nonFinite: string;
  kept: boolean;
}

/** A side is `null` where it has no such gradient. */
export interface MetricsRow extends Record<Side, SideTensor | null> {
  row: number;
  role: string;
  state: "unknown" | "agrees" | "reordered" | "differs";
  basis: "none" | "fingerprint" | "full" | "unpadded" | "summary" | "shape";
  max_abs_error: Figure;
  relative_error: Figure;
  cosine: Figure;
  outside: Figure;
  tolerance: Figure;
  /** Why it has its state, if the numbers do not tell. */
  reason: string;
}

export interface Difference extends Record<Side, Overview> {
  /** The index of the largest difference; `null` if the shapes allow none. */
  worst: number[] | null;
  rearranged: boolean;
}
