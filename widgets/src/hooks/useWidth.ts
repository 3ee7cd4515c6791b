import type { RefObject } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";

/** An element's width, which is 0 until it is on the page. */
export function useWidth<Target extends HTMLElement>(given?: RefObject<Target | null>) {
  const own = useRef<Target>(null);
  const ref = given ?? own;
  const [width, setWidth] = useState(0);
  useLayoutEffect(() => {
    const measure = () => setWidth((known) => ref.current?.clientWidth || known);
    const observer = new ResizeObserver(() => requestAnimationFrame(measure));
    if (ref.current) observer.observe(ref.current);
    measure();
    return () => observer.disconnect();
  }, []);
  return [ref, width] as const;
}
