/** Why something failed, if it did. */
export function Problem({ text }: { text?: string }) {
  if (!text) return null;
  return (
    <p class="tm-problem" role="alert">
      {text}
    </p>
  );
}
