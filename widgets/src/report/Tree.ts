/** Strings the lines that `report/calls.py` took down together, as `TreeService` would. */

import { counted } from "../format";
import type { Folded, Line, Place, Single, View } from "../protocol";
import { matches } from "./lists";
import { LeftOut, type Transcript } from "./Transcript";

const NONE = -1;

interface Below {
  /** How many there are in the trace. */
  children: number;
  folds: Folded[];
}

interface Node extends Below {
  line: Single;
  parent: number;
  step: number;
  name: string;
  /** What the filter searches. */
  terms: string[];
}

/** Says which of a parent's children a call is, in a way that holds in other steps and ranks. */
type Turn = { label: string; position: number };

export class Tree {
  readonly nodes = new Map<number, Node>();
  readonly steps: number[];
  private readonly children = new Map<string, Node[]>();

  constructor(private readonly transcript: Transcript) {
    const nodes = transcript.all<never, Node>("node").map(({ result }) => result);
    for (const node of nodes.sort((a, b) => a.line.call - b.line.call)) {
      const key = `${node.parent} ${node.step}`;
      this.nodes.set(node.line.call, node);
      if (!this.children.has(key)) this.children.set(key, []);
      this.children.get(key)?.push(node);
    }
    this.steps = [...new Set(nodes.map(({ step }) => step))].sort((a, b) => a - b);
  }

  lines(view: View): Line[] {
    const top = this.transcript.find<Below>("top", { step: view.step });
    if (!top) return [];
    if (view.filter.trim()) {
      return [...this.nodes.values()]
        .filter(({ step, terms }) => step === view.step && matches(view.filter, terms))
        .map(({ line, name }) => ({ ...line, label: name, expandable: false, jump: null }));
    }
    const lines: Line[] = [];
    const add = (line: Line, depth: number, parent: number, expanded = false) =>
      lines.push({ ...line, depth, parent, expanded }) - 1;
    const addCall = (node: Node, depth: number, parent: number) => {
      const { line } = node;
      const isOpen = view.open.includes(line.call);
      const own = add(view.prune ? line : { ...line, jump: null }, depth, parent, isOpen);
      if (isOpen) addBelow(node, line.call, depth + 1, own);
    };
    const addBelow = (below: Below, call: number, depth: number, parent: number) => {
      const [nodes, folds] = [this.below(call, view.step), view.prune ? below.folds : []];
      const singles = nodes.filter(({ line }) => !folds.some((fold) => holds(fold, line.call)));
      const rows = [...singles.map(({ line }) => line), ...folds].sort((a, b) => a.call - b.call);
      for (const row of rows) {
        if (row.kind !== "fold") addCall(this.node(row.call), depth, parent);
        else if (!view.unfolded.some((member) => holds(row, member))) add(row, depth, parent);
        else {
          const own = add(row, depth, parent, true);
          const members = nodes.filter(({ line }) => holds(row, line.call));
          for (const member of members) addCall(member, depth, own);
          if (members.length < row.count) add(gap(row.count - members.length), depth, own);
        }
      }
      const rest = folds.reduce((left, fold) => left - fold.count, below.children - singles.length);
      if (rest > 0) add(gap(rest), depth, parent);
    };
    addBelow(top, NONE, 0, NONE);
    return lines;
  }

  place(view: View, selected: number | null): Place {
    const { steps } = this;
    if (!steps.includes(view.step)) {
      const around = [steps.findLast((s) => s < view.step), steps.find((s) => s > view.step)];
      return { view, selected, line: null, nearest: around.filter((step) => step !== undefined) };
    }
    const line = this.lines(view).findIndex((one) => one.kind !== "fold" && one.call === selected);
    return { view, selected, line: line < 0 ? null : line, nearest: null };
  }

  reveal(given: View, call: number): Place {
    const { step } = this.node(call);
    const place = this.place(this.atStep(given, step), call);
    if (place.line !== null) return place;
    const { view } = place;
    const way = this.wayTo(call);
    const isFolded = (own: number) => {
      const { parent } = this.node(own);
      const below = this.nodes.get(parent) ?? this.transcript.get<Below>("top", { step });
      return view.prune && below.folds.some((fold) => holds(fold, own));
    };
    const open = [...new Set([...view.open, ...way.slice(0, -1)])];
    const unfolded = [...view.unfolded, ...way.filter(isFolded)];
    return this.place({ ...view, filter: "", open, unfolded }, call);
  }

  /** The same place in another step, where `from` is this tree or that of another rank. */
  step(view: View, selected: number | null, step: number, from: Tree = this): Place {
    // The rows that are open, and the selection, wait for the next step that has calls.
    if (!this.steps.includes(step)) return this.place({ ...view, step }, selected);
    const [same] = this.counterparts(selected === null ? [] : [selected], step, from);
    const first = this.below(NONE, step).find(({ line }) => line.kind === "module");
    return this.place(this.atStep(view, step, from), same ?? first?.line.call ?? null);
  }

  private atStep(view: View, step: number, from: Tree = this): View {
    if (step === view.step && from === this) return view;
    const open = this.counterparts(view.open, step, from);
    const first = this.below(NONE, step)[0];
    if (view.open.length && !open.length && first) open.push(first.line.call);
    return { ...view, step, open, unfolded: this.counterparts(view.unfolded, step, from) };
  }

  private counterparts(calls: number[], step: number, from: Tree): number[] {
    const follow = (call: number | undefined, { label, position }: Turn) =>
      call === undefined ? undefined : this.alike(call, step, label)[position];
    return calls
      .filter((call) => from.nodes.has(call))
      .flatMap((call) => from.turnsTo(call).reduce(follow, NONE) ?? []);
  }

  private turnsTo(call: number): Turn[] {
    return this.wayTo(call).map((own) => {
      const { parent, step, line } = this.node(own);
      return { label: line.label, position: this.alike(parent, step, line.label).indexOf(own) };
    });
  }

  private alike(parent: number, step: number, label: string): number[] {
    return this.below(parent, step).flatMap(({ line }) => (line.label === label ? line.call : []));
  }

  private wayTo(call: number): number[] {
    return call === NONE ? [] : [...this.wayTo(this.node(call).parent), call];
  }

  private below(parent: number, step: number): Node[] {
    return this.children.get(`${parent} ${step}`) ?? [];
  }

  private node(call: number): Node {
    const node = this.nodes.get(call);
    if (!node) throw new LeftOut("That call");
    return node;
  }
}

function holds(fold: Folded, call: number): boolean {
  return fold.call <= call && call <= fold.last;
}

function gap(calls: number): Line {
  const label = `${counted(calls, "more call")}, not in this report`;
  const place = { depth: 0, parent: NONE, expandable: false, expanded: false };
  return { kind: "gap", call: NONE, label, type: "", ...place };
}
