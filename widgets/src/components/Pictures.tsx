import { useLayoutEffect } from "preact/hooks";

interface Props<Subject> {
  /** Only a report has them. */
  subjects?: Subject[];
  nameOf: (subject: Subject) => string;
  isOpen: (subject: Subject) => boolean;
  onOpen: (subject: Subject) => void;
}

/** A button for each picture that a report holds. The first is open from the start. */
export function Pictures<Subject>({ subjects = [], nameOf, isOpen, onOpen }: Props<Subject>) {
  useLayoutEffect(() => {
    if (subjects[0]) onOpen(subjects[0]);
  }, [subjects[0]]);
  if (!subjects.length) return null;
  return (
    <nav class="tm-pictures" aria-label="Pictures in this report">
      <span class="tm-faint">Pictures</span>
      {subjects.map((subject, position) => (
        <button
          type="button"
          key={position}
          title={nameOf(subject)}
          aria-pressed={isOpen(subject)}
          onClick={() => onOpen(subject)}
        >
          <bdi>{nameOf(subject)}</bdi>
        </button>
      ))}
    </nav>
  );
}
