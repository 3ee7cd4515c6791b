import { useContext, useLayoutEffect, useRef, useState } from "preact/hooks";
import {
  ChannelContext,
  type Given,
  keyOf,
  problemOf,
  type Request,
  type Result,
} from "../channel";

export interface Fetched<Value> {
  value?: Value;
  /** `value` answers an earlier question, and stays only so that nothing flickers. */
  stale: boolean;
  problem?: string;
}

/**
 * The result of `load` for the latest `key`. One load runs at a time, and those that were
 * overtaken meanwhile are skipped, so typing or dragging cannot pile up work in the kernel.
 */
export function useLatest<Value>(
  key: string,
  load: () => Promise<Value>,
  known?: Value,
): Fetched<Value> {
  const [, redraw] = useState({});
  const loading = useRef(false);
  const last = useRef<{ key?: string; value?: Value; failed?: string; problem?: string }>({});
  if (known !== undefined) last.current = { key, value: known };
  useLayoutEffect(() => {
    if (loading.current || key === last.current.key || key === last.current.failed) return;
    loading.current = true;
    load()
      .then(
        (value) => (last.current = { key, value }),
        (error) => Object.assign(last.current, { failed: key, problem: problemOf(error) }),
      )
      .then(() => {
        loading.current = false;
        redraw({});
      });
  });
  const { value, failed, problem } = last.current;
  return { value, stale: last.current.key !== key, problem: failed === key ? problem : undefined };
}

/** The kernel's answer to a request that changes nothing. */
export function useAnswer<Name extends Request>(
  request: Name,
  parameters: Given<Name>,
): Fetched<Result<Name>> {
  const channel = useContext(ChannelContext);
  return useLatest(
    keyOf(request, parameters),
    () => channel.fetch(request, parameters),
    channel.recall(request, parameters),
  );
}
