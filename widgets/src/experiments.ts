/** The requests of `services/experiments.py`. */

import type { Figure } from "./protocol";

export interface ExperimentRequests {
  /** At the step of `call`, or else at the last. */
  check: [{ names: string[]; call: number | null }, { rows: CheckRow[] }];
  patchable: [{ call: number }, { tensors: Patchable[] }];
  /** `slicing` is a position in the tensor's `slicings`. Without a variable, it is zeroed. */
  patch: [{ slot: number; slicing: number | null; index: number; variable: string | null }, Effect];
  keepPatched: [object, { variable: string }];
  dropPatched: [object, object];
}

export interface CheckRow {
  title: string;
  status: "passed" | "failed" | "skipped";
  call: number | null;
  lines: string[];
}

export interface Patchable {
  slot: number;
  label: string;
  slicings: { noun: string; axis: number; parts: number }[];
  /** Those of the notebook that hold a tensor of its shape. */
  variables: string[];
}

export interface Effect {
  summary: string;
  /** `change` is the norm of the difference over that of the recorded output. */
  rows: { call: number; name: string; change: Figure; note: string }[];
  /** How many earlier rows were left out. */
  more: number;
}
