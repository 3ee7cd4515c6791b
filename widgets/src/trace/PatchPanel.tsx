import { useContext, useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { ChannelContext, type Given } from "../channel";
import { Actions } from "../components/Actions";
import { Drawer } from "../components/Drawer";
import { Link } from "../components/Link";
import { Problem } from "../components/Problem";
import { Activity } from "../components/Shell";
import type { Effect, Patchable } from "../experiments";
import { brief, counted, grouped } from "../format";
import { type Attempt, useAttempt } from "../hooks/useAttempt";
import { onEnter } from "../keys";
import type { CallDetails } from "../protocol";

interface Props {
  attempt: Attempt<CallDetails, { tensors: Patchable[] }>;
  onGoTo: (call: number) => void;
  onClose: () => void;
}

/** Runs the call's step again with one of its tensors changed, and shows what that did. */
export function PatchPanel({ attempt: { subject, result, problem }, onGoTo, onClose }: Props) {
  const channel = useContext(ChannelContext);
  const patch = useAttempt((given: Given<"patch">) => channel.ask("patch", given));
  useEffect(() => () => void channel.ask("dropPatched", {}).catch(() => {}), []);
  const { attempt } = patch;
  const busy = attempt !== null && !attempt.result && !attempt.problem;
  return (
    <Drawer
      label="Patch"
      title={`${subject.name} · patch`}
      subtitle={`step ${subject.step} · run again with a tensor changed`}
      waiting={!result && "Reading its tensors…"}
      problem={problem}
      onClose={onClose}
    >
      {result?.tensors.length === 0 && <p class="tm-empty">It has no tensor to patch.</p>}
      {result && (
        <PatchForm
          tensors={result.tensors}
          busy={busy}
          onRun={patch.start}
          onEdit={patch.dismiss}
        />
      )}
      {busy && (
        <p class="tm-empty">
          <Activity text="Running the step again…" />
        </p>
      )}
      <Problem text={attempt?.problem} />
      {attempt?.result && <Effects effect={attempt.result} onGoTo={onGoTo} />}
    </Drawer>
  );
}

interface FormProps {
  tensors: Patchable[];
  busy: boolean;
  onRun: (given: Given<"patch">) => void;
  /** An effect must not stay beside a form that describes another patch. */
  onEdit: () => void;
}

function PatchForm({ tensors, busy, onRun, onEdit }: FormProps) {
  const [position, setPosition] = useState(0);
  const [chosen, setChosen] = useState({ slicing: "", variable: "" });
  const [index, setIndex] = useState("0");
  const tensor = tensors[position];
  if (!tensor) return null;
  const slicing = chosen.slicing ? tensor.slicings[Number(chosen.slicing)] : undefined;
  const onSubmit = (event: Event) => {
    event.preventDefault();
    if (busy) return;
    onRun({
      slot: tensor.slot,
      slicing: slicing ? Number(chosen.slicing) : null,
      index: Math.trunc(Number(index)),
      variable: chosen.variable || null,
    });
  };
  return (
    <form class="tm-patch" onSubmit={onSubmit} onInput={onEdit}>
      In
      <select
        aria-label="Tensor"
        value={position}
        onInput={(event) => {
          setPosition(Number(event.currentTarget.value));
          setChosen({ slicing: "", variable: "" });
        }}
      >
        {tensors.map(({ slot, label }, number) => (
          <option key={slot} value={number}>
            {label}
          </option>
        ))}
      </select>
      replace
      <select
        aria-label="Part"
        value={chosen.slicing}
        onInput={(event) => setChosen({ ...chosen, slicing: event.currentTarget.value })}
      >
        <option value="">everything</option>
        {tensor.slicings.map(({ noun }, number) => (
          <option key={noun} value={number}>
            one {noun}
          </option>
        ))}
      </select>
      {slicing && (
        <label>
          <input
            type="number"
            aria-label="Index"
            required
            min={0}
            max={slicing.parts - 1}
            value={index}
            onKeyDown={onEnter(onSubmit)}
            onInput={(event) => setIndex(event.currentTarget.value)}
          />
          <span class="tm-faint">of 0–{grouped(slicing.parts - 1)}</span>
        </label>
      )}
      with
      <select
        aria-label="Replacement"
        value={chosen.variable}
        onInput={(event) => setChosen({ ...chosen, variable: event.currentTarget.value })}
      >
        <option value="">zeros</option>
        <optgroup label={`${tensor.variables.length ? "Variables" : "No variable"} of this shape`}>
          {tensor.variables.map((name) => (
            <option key={name}>{name}</option>
          ))}
        </optgroup>
      </select>
      <span class="tm-primary">
        <button type="submit" aria-busy={busy}>
          Run
        </button>
      </span>
    </form>
  );
}

function Effects({ effect, onGoTo }: { effect: Effect; onGoTo: (call: number) => void }) {
  const channel = useContext(ChannelContext);
  const foot = useRef<HTMLParagraphElement>(null);
  useLayoutEffect(() => {
    foot.current?.scrollIntoView({ block: "nearest" });
  }, [effect]);
  const sizes = effect.rows.map(({ change }) => Number(change)).filter(Number.isFinite);
  const largest = Math.max(...sizes) || 1;
  // Tab stops at one layer, and the arrow keys go to the others.
  const [stop, setStop] = useState(0);
  function onKeyDown(event: KeyboardEvent) {
    const links = (event.currentTarget as HTMLElement).querySelectorAll("button");
    const next = { ArrowDown: stop + 1, ArrowUp: stop - 1, Home: 0, End: links.length - 1 }[
      event.key
    ];
    if (next === undefined) return;
    event.preventDefault();
    event.stopPropagation();
    links[next]?.focus();
  }
  const keep = {
    label: "Keep the trace",
    title: "Put the trace of the patched run in a new variable, to show it or to compare it",
    async run() {
      const { variable } = await channel.ask("keepPatched", {});
      return (
        <>
          Now in <code>{variable}</code>
        </>
      );
    },
  };
  return (
    <>
      <div class="tm-title">
        <strong role="status">{effect.summary}</strong>
        <Actions actions={[keep]} />
      </div>
      <ul class="tm-effects" aria-label="Effect on the later layers" onKeyDown={onKeyDown}>
        {effect.rows.map(({ call, name, change, note }, position) => (
          <li key={call}>
            <Link
              title={name}
              tabIndex={position === stop ? 0 : -1}
              onFocus={() => setStop(position)}
              onClick={() => onGoTo(call)}
            >
              {name}
            </Link>
            <span class={change === 0 ? "tm-faint" : ""}>
              {note || (change === 0 ? "same" : `${brief(100 * Number(change))}%`)}
            </span>
            <span class="tm-effect" style={{ "--share": Math.min(Number(change) / largest, 1) }} />
          </li>
        ))}
      </ul>
      <p class="tm-faint" ref={foot}>
        How far each later layer's first output moves, as a share of its norm.
        {effect.more > 0 && ` The first ${counted(effect.more, "layer")} are left out.`}
      </p>
    </>
  );
}
