/** Stands in for the kernel: it answers the front end's requests from a report's transcripts. */

import type { Given, Request } from "../channel";
import type { Answerer } from "../connection";
import type {
  Curve,
  History,
  Opening,
  Page,
  ParameterPage,
  Range,
  TensorRow,
  TraceRequests,
} from "../protocol";
import { matches, pageOf, sorted, tensorMatches } from "./lists";
import { LeftOut, type Transcript } from "./Transcript";
import { Tree } from "./Tree";
import { tileOf } from "./tiles";

type Handlers = { [Name in Request]?: (given: Given<Name>) => unknown };
type Tensors = Page<TensorRow> & { idle: string[] };
type Updates = TraceRequests["updates"][1];

const MOST_SPANS = 8;

export class Report implements Answerer {
  readonly state = "ready";
  onState = () => {};
  private readonly scopes: Map<number, Scope>;

  constructor(transcripts: Map<number, Transcript>) {
    const ranks = [...transcripts.keys()].sort((a, b) => a - b);
    this.scopes = new Map([...transcripts].map(([rank, own]) => [rank, new Scope(own, ranks)]));
  }

  get opening(): Opening {
    return ([...this.scopes.values()][0] as Scope).screen;
  }

  async send<Result>(message: object): Promise<Result> {
    const { request, parameters, scope } = message as {
      request: Request;
      parameters: never;
      scope: Opening["scope"];
    };
    const answer =
      request === "rank" ? this.rank(parameters) : this.of(scope.rank).answer(request, parameters);
    return answer as Result;
  }

  private rank({ rank, origin, view, selected }: Given<"rank">): Opening {
    const [{ tree, screen }, from] = [this.of(rank), this.of(origin).tree];
    const step = from.nodes.get(selected ?? -1)?.step;
    if (selected === null || step === undefined || !tree.steps.includes(step)) return { ...screen };
    const place = from === tree ? { view, selected } : tree.step(view, selected, step, from);
    return { ...screen, place: tree.reveal(place.view, place.selected ?? selected) };
  }

  private of(rank = 0): Scope {
    const scope = this.scopes.get(rank);
    if (!scope) throw new LeftOut(`Rank ${rank}`);
    return scope;
  }
}

/** A trace, one of its ranks, or a comparison. Most requests need no handler, only looking up. */
class Scope {
  readonly tree: Tree;
  readonly screen: Opening;

  constructor(
    private readonly transcript: Transcript,
    ranks: number[],
  ) {
    this.tree = new Tree(transcript);
    const screen = transcript.get<Opening>("screen");
    const pictures = transcript
      .all<{ place: number }, never>("picture")
      .toSorted((a, b) => a.parameters.place - b.parameters.place)
      .map(({ result }) => result);
    const isWhole = this.tree.nodes.size === transcript.get<{ calls: number }>("whole").calls;
    const place = this.tree.place(screen.place.view, screen.place.selected);
    this.screen = { ...screen, place, report: { pictures, isWhole, ranks } };
  }

  answer(request: Request, parameters: { page?: number }): unknown {
    const handler = this.handlers[request];
    if (handler) return handler(parameters as never);
    const { page, ...rest } = parameters;
    const list = page === undefined ? undefined : this.transcript.find<Page<never>>(request, rest);
    return list ? pageOf(list, page ?? 0) : this.transcript.get(request, parameters);
  }

  private readonly handlers: Handlers = {
    tree: ({ view, page }) => pageOf({ rows: this.tree.lines(view) }, page),
    reveal: ({ view, call }) => this.tree.reveal(view, call),
    step: ({ view, selected, step }) => this.tree.step(view, selected, step),
    tensors: (given) => this.tensors(given),
    parameters: (given) => this.parameters(given),
    history: (given) => this.history(given),
    updates: ({ span }) => this.updates(span),
    tile: (query) => tileOf(this.transcript, "tile", query),
    differenceTile: (query) => tileOf(this.transcript, "differenceTile", query),
  };

  private tensorsOf(call: number): Tensors {
    return this.transcript.get<Tensors>("tensors", { listing: { call } }, "That call");
  }

  private tensors({ listing, page }: Given<"tensors">) {
    const { call, text, sort } = listing;
    const list =
      call === null
        ? {
            ...this.transcript.get<Tensors>("columns"),
            rows: [...this.tree.nodes].flatMap(([own, { terms }]) =>
              this.tensorsOf(own)
                .rows.filter((row) => !text || tensorMatches(text, row, terms))
                .sort(bySlot),
            ),
          }
        : this.tensorsOf(call);
    const rows = sort === null ? list.rows : sorted(list.rows.toSorted(bySlot), listing);
    return pageOf({ ...list, rows }, page);
  }

  private parameters({ listing, page }: Given<"parameters">) {
    const distance = ({ step }: ParameterPage) => Math.abs(step - listing.step);
    const [list] = this.transcript
      .all<never, ParameterPage>("parameters")
      .map(({ result }) => result)
      .sort((a, b) => distance(a) - distance(b) || a.step - b.step);
    if (!list) throw new LeftOut();
    const found = list.rows.filter((row) => matches(listing.text, [row.path]));
    const remarks = list.remarks.flatMap(({ remark, tone, count }) => {
      const own = found.filter((row) => row.remark === remark && row.tone === tone).length;
      return listing.text && !own ? [] : { remark, tone, count: listing.text ? own : count };
    });
    // The kernel's own order is that of the remarks.
    const isOwn = listing.sort === null || listing.sort === "remark";
    const inOrder = found.toSorted((a, b) => a.parameter - b.parameter);
    const rows = isOwn ? (listing.descending ? found.reverse() : found) : sorted(inOrder, listing);
    return pageOf({ ...list, remarks, rows }, page);
  }

  /** A history is the same for all the calls that one line made of one module, and is held once. */
  private history({ call, tensor }: Given<"history">): History {
    const { rows } = this.tensorsOf(call);
    const own = (name: { role: string; name: string } | null) =>
      rows.find((row) => row.role === name?.role && row.name === name.name);
    const original = this.transcript.get<{ call: number }>("original", { call }).call;
    const asked = { call: original, tensor: own(tensor) ? tensor : null };
    const history = this.transcript.get<History>("history", asked, "Its history");
    const slot = own(history.tensor)?.slot;
    if (!history.tensor || slot === undefined) return { tensor: null };
    return { ...history, tensor: { ...history.tensor, slot } };
  }

  /** A long run's curves are also held in spans, which have more of its points. */
  private updates(span: Range | null): Updates {
    const whole = this.transcript.get<Updates>("updates", { span: null });
    const parts = this.transcript
      .all<Given<"updates">, Updates>("updates")
      .filter(
        ({ parameters: { span: own } }) => span && own && own[0] <= span[1] && span[0] <= own[1],
      );
    if (!parts.length || parts.length > MOST_SPANS) return whole;
    const joined = (name: "loss" | "gradNorm"): Curve[] =>
      whole[name].map((curve, n) => ({
        ...curve,
        points: parts.flatMap(({ result }) => result[name][n]?.points ?? []),
      }));
    return { ...whole, loss: joined("loss"), gradNorm: joined("gradNorm") };
  }
}

function bySlot(a: TensorRow, b: TensorRow): number {
  return a.slot - b.slot;
}
