import { useContext, useRef, useState } from "preact/hooks";
import { ChannelContext, problemOf } from "../channel";
import type { Materialized, TensorRow } from "../protocol";

export interface Attempt {
  row: TensorRow;
  tensor?: Materialized;
  problem?: string;
}

/** The tensor that the user last asked for. */
export function useMaterialize() {
  const channel = useContext(ChannelContext);
  const [attempt, setAttempt] = useState<Attempt | null>(null);
  const latest = useRef<Attempt | null>(null);
  const begin = (started: Attempt | null) => {
    latest.current = started;
    setAttempt(started);
  };
  async function materialize(row: TensorRow) {
    const started = { row };
    begin(started);
    const outcome = await channel.ask("materialize", { slot: row.slot }).then(
      (tensor) => ({ tensor }),
      (error) => ({ problem: problemOf(error) }),
    );
    if (latest.current === started) setAttempt({ row, ...outcome });
  }
  return { attempt, materialize, dismiss: () => begin(null) };
}
