import { Problem } from "../components/Problem";
import { classes } from "../format";
import { useAnswer } from "../hooks/useAnswer";

export function Stack({ call }: { call: number }) {
  const { value, stale, problem } = useAnswer("stack", { call });
  if (problem) return <Problem text={problem} />;
  return (
    <ol class={classes("tm-stack", stale && "tm-stale")} aria-label="Call stack, innermost first">
      {value?.frames.map((frame, depth) => (
        <li key={depth}>
          <span class="tm-faint" title={frame.file}>
            {frame.place} in {frame.function}
          </span>
          <code>{frame.code}</code>
        </li>
      ))}
    </ol>
  );
}
