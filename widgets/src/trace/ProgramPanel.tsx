import { Actions, copying } from "../components/Actions";
import { Drawer } from "../components/Drawer";
import type { Attempt } from "../hooks/useAttempt";
import type { CallDetails } from "../protocol";

interface Props {
  attempt: Attempt<CallDetails, { source: string }>;
  onClose: () => void;
}

export function ProgramPanel({ attempt: { subject, result, problem }, onClose }: Props) {
  return (
    <Drawer
      label="Program"
      title={`${subject.name} · program`}
      subtitle={`step ${subject.step} · as Python over torch operators`}
      waiting={!result && "Running the call again to write it down…"}
      problem={problem}
      onClose={onClose}
    >
      {result && (
        <>
          {/* biome-ignore lint/a11y/noNoninteractiveTabindex: it scrolls by keyboard */}
          <pre class="tm-program" tabIndex={0}>
            {result.source}
          </pre>
          <Actions actions={[copying("Copy source", "Copy the whole program", result.source)]} />
        </>
      )}
    </Drawer>
  );
}
