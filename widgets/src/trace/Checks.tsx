import { useContext, useLayoutEffect, useRef, useState } from "preact/hooks";
import { ChannelContext, type Given } from "../channel";
import { Drawer } from "../components/Drawer";
import { Link } from "../components/Link";
import type { CheckRow } from "../experiments";
import { useAttempt } from "../hooks/useAttempt";

const CHECKS: Record<string, string> = {
  batch: "Samples do not affect each other",
  causal: "No looking ahead, and a cache changes nothing",
  padding: "Padding does not affect real positions",
  determinism: "Two runs in eval mode agree",
  gradients: "Custom backward passes are the derivative",
  compile: "torch.compile gives the eager result (slow)",
};

const MARKS = { passed: "✓", failed: "⚠\ufe0e", skipped: "–" };

/** The checks that were last asked for, and how far they are. */
export function useChecks() {
  const channel = useContext(ChannelContext);
  const [counts, setCounts] = useState<[number, number] | null>(null);
  const checks = useAttempt((given: Given<"check">) => {
    setCounts(null);
    return channel.follow("check", given, (...counted) => setCounts(counted));
  });
  return { ...checks, counts };
}

interface MenuProps {
  /** The selected call, if the trace has other steps than its own. */
  call: number | null;
  onRun: (given: Given<"check">) => void;
}

export function ChecksMenu({ call, onRun }: MenuProps) {
  const [open, setOpen] = useState(false);
  const [here, setHere] = useState(false);
  const root = useRef<HTMLDivElement>(null);
  const buttons = () => [...(root.current?.querySelectorAll("button") ?? [])];
  useLayoutEffect(() => {
    if (!open) return;
    buttons()[1]?.focus();
    const onPointer = (event: Event) =>
      setOpen(event.composedPath().includes(root.current as EventTarget));
    document.addEventListener("pointerdown", onPointer, true);
    return () => document.removeEventListener("pointerdown", onPointer, true);
  }, [open]);
  function close() {
    setOpen(false);
    buttons()[0]?.focus();
  }
  function onKeyDown(event: KeyboardEvent) {
    const items = buttons().slice(1);
    const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.key === "Tab") close();
    if (event.key !== "Escape" && !move) return;
    event.preventDefault();
    event.stopPropagation();
    if (!move) return close();
    items.at((items.indexOf(event.target as HTMLButtonElement) + move) % items.length)?.focus();
  }
  const item = (label: string, hint: string, names: string[]) => (
    <button
      type="button"
      role="menuitem"
      key={label}
      onClick={() => {
        close();
        onRun({ names, call: here ? call : null });
      }}
    >
      <strong>{label}</strong> <span class="tm-faint">{hint}</span>
    </button>
  );
  return (
    <div class="tm-menu" ref={root}>
      <button
        type="button"
        title="Test the model for faults that no single run shows"
        aria-haspopup="menu"
        aria-expanded={open}
        onClick={() => setOpen(!open)}
      >
        Checks <span aria-hidden="true">▾</span>
      </button>
      {open && (
        <div role="menu" aria-label="Checks" onKeyDown={onKeyDown}>
          {item("All that apply", "Every check below but compile", [])}
          {Object.entries(CHECKS).map(([name, hint]) => item(name, hint, [name]))}
          {call !== null && (
            <button
              type="button"
              role="menuitemcheckbox"
              aria-checked={here}
              onClick={() => setHere(!here)}
            >
              At the selected call's step, not the last
            </button>
          )}
        </div>
      )}
    </div>
  );
}

interface PanelProps {
  checks: ReturnType<typeof useChecks>;
  onGoTo: (call: number) => void;
}

export function ChecksPanel({ checks: { attempt, counts, dismiss }, onGoTo }: PanelProps) {
  if (!attempt) return null;
  const { subject, result, problem } = attempt;
  const [done, total] = counts ?? [0, 1];
  return (
    <Drawer
      label="Results of the checks"
      title="Checks"
      subtitle={result ? tally(result.rows) : subject.names.join(", ")}
      waiting={!result && "Running the model again. Interrupt the kernel to stop."}
      problem={problem}
      onClose={dismiss}
    >
      {!result && !problem && (
        <p class="tm-checking">
          <progress aria-label="Checks done" value={done} max={total} />
          {counts && `${done} of ${total} done`}
        </p>
      )}
      {result && (
        <ul class="tm-checks">
          {result.rows.map(({ title, status, call, lines: [first, ...details] }) => (
            <li key={title} class={`tm-check-${status}`}>
              <span role="img" aria-label={status}>
                {MARKS[status]}
              </span>
              <span>{title}</span>
              <div>
                <p>
                  {first} {call !== null && <Link onClick={() => onGoTo(call)}>Show</Link>}
                </p>
                {details.map((line) => (
                  <p key={line} class="tm-faint">
                    {line}
                  </p>
                ))}
              </div>
            </li>
          ))}
        </ul>
      )}
    </Drawer>
  );
}

function tally(rows: CheckRow[]): string {
  return ["failed", "passed", "skipped"]
    .map((status) => [rows.filter((row) => row.status === status).length, status])
    .filter(([amount]) => amount)
    .map((words) => words.join(" "))
    .join(" · ");
}
