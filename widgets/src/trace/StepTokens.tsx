import { useLayoutEffect, useRef } from "preact/hooks";
import { useAnswer } from "../hooks/useAnswer";
import { PAGE_ROWS } from "../protocol";

/** The steps of a generation around this one, each as the token that it read. */
export function StepTokens({ step, onStep }: { step: number; onStep: (step: number) => void }) {
  const { value } = useAnswer("stepTokens", { page: Math.floor(step / PAGE_ROWS) });
  const strip = useRef<HTMLFieldSetElement>(null);
  useLayoutEffect(() => {
    // Only the strip may scroll. `scrollIntoView` would also move the notebook.
    const current = strip.current?.querySelector<HTMLElement>("[aria-current=true]");
    if (!strip.current || !current) return;
    const { scrollLeft, clientWidth } = strip.current;
    const [left, right] = [current.offsetLeft - 60, current.offsetLeft + current.offsetWidth + 60];
    strip.current.scrollLeft = Math.min(left, Math.max(scrollLeft, right - clientWidth));
  }, [step, value]);
  function onKeyDown(event: KeyboardEvent) {
    const button = event.currentTarget as HTMLElement;
    const neighbours = { ArrowLeft: button.previousSibling, ArrowRight: button.nextSibling };
    const neighbour = neighbours[event.key as keyof typeof neighbours];
    if (neighbour instanceof HTMLButtonElement) neighbour.focus();
  }
  const rows = value?.rows ?? [];
  const stop = rows.find((row) => row.step === step) ?? rows[0];
  return (
    <fieldset class="tm-step-tokens" aria-label="What each step read" ref={strip}>
      <span
        class="tm-faint"
        title="What each step read, which the step before chose. Of a batch, the first row."
      >
        Token by step
      </span>
      {rows.map((row) => (
        <button
          type="button"
          key={row.step}
          aria-label={`Step ${row.step}: ${row.text}`}
          aria-current={row.step === step}
          tabIndex={row === stop ? 0 : -1}
          onKeyDown={onKeyDown}
          onClick={() => onStep(row.step)}
        >
          <i>{row.step}</i>
          <bdi>{row.text}</bdi>
          {row.returned && (
            <span title="The last token, which this step chose">
              <i> →</i>
              <bdi>{row.returned}</bdi>
            </span>
          )}
        </button>
      ))}
    </fieldset>
  );
}
