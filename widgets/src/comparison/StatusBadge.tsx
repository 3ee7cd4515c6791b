import type { Judgement } from "./protocol";

const WORDS = {
  unpaired: ["unpaired", "The candidate has no such call"],
  uncompared: ["not compared", "It has no output that both sides recorded"],
  agrees: ["agrees", "Its outputs agree"],
  harmless: ["no effect", "Its outputs differ, but what is computed from them agrees"],
  inherits: ["differs", "Its outputs differ, but so does an input or a call within"],
  diverges: ["diverges", "Its inputs agree and its outputs do not"],
};

export function StatusBadge({ status, first }: Pick<Judgement, "status" | "first">) {
  if (first) return <span class="tm-badge tm-culprit">{"⚠\ufe0e first divergence"}</span>;
  const [text, title] = WORDS[status];
  return (
    <span class="tm-badge" data-tone={status} title={title}>
      {text}
    </span>
  );
}
