import { useContext } from "preact/hooks";
import { ChannelContext, type Given, keyOf, type Request, type Result } from "../channel";
import { PAGE_ROWS, type Page } from "../protocol";
import { useLatest } from "./useAnswer";

type Paged = { [Name in Request]: Result<Name> extends Page<unknown> ? Name : never }[Request];
type RowOf<Name extends Paged> = Result<Name>["rows"][number];

export interface Rows<Row> {
  total: number;
  at: (position: number) => Row | undefined;
  /** Whether any answer has come. */
  ready: boolean;
  /** The rows are those of an earlier query. */
  stale: boolean;
  problem?: string;
}

/** The rows from `start` up to `stop` of a list that the kernel serves in pages. */
export function usePages<Name extends Paged>(
  request: Name,
  query: Omit<Given<Name>, "page">,
  { start, stop }: { start: number; stop: number },
): Rows<RowOf<Name>> & { page?: Result<Name> } {
  const channel = useContext(ChannelContext);
  const first = Math.floor(start / PAGE_ROWS);
  const length = Math.floor(Math.max(start, stop - 1) / PAGE_ROWS) - first + 1;
  const asked = Array.from({ length }, (_, n) => ({ ...query, page: first + n }) as Given<Name>);
  const key = keyOf(request, query);
  const gather = (pages: unknown[]) => ({ key, first, pages: pages as Page<RowOf<Name>>[] });
  const known = asked.map((one) => channel.recall(request, one));
  const { value, problem } = useLatest(
    keyOf(request, asked),
    () => Promise.all(asked.map((one, n) => known[n] ?? channel.fetch(request, one))).then(gather),
    known.every(Boolean) ? gather(known) : undefined,
  );
  return {
    page: value?.pages[0] as Result<Name> | undefined,
    total: value?.pages[0]?.total ?? 0,
    at: (position) =>
      value?.pages[Math.floor(position / PAGE_ROWS) - value.first]?.rows[position % PAGE_ROWS],
    ready: value !== undefined,
    stale: value?.key !== key,
    problem,
  };
}
