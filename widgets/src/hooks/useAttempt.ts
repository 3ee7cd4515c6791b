import { useRef, useState } from "preact/hooks";
import { problemOf } from "../channel";

export interface Attempt<Subject, Value> {
  subject: Subject;
  result?: Value;
  problem?: string;
}

/** What the user last asked for, such as a tensor, and how that went. */
export function useAttempt<Subject, Value>(load: (subject: Subject) => Promise<Value>) {
  const [attempt, setAttempt] = useState<Attempt<Subject, Value> | null>(null);
  const latest = useRef(attempt);
  const begin = (started: typeof attempt) => {
    latest.current = started;
    setAttempt(started);
  };
  async function start(subject: Subject) {
    const started = { subject };
    begin(started);
    const outcome = await load(subject).then(
      (result) => ({ result }),
      (error) => ({ problem: problemOf(error) }),
    );
    if (latest.current === started) setAttempt({ subject, ...outcome });
  }
  return { attempt, start, dismiss: () => begin(null) };
}
