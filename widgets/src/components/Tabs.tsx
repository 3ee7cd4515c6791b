const TABS = ["Layers", "All tensors"] as const;
export type Tab = (typeof TABS)[number];

export function Tabs({ tab, onTab }: { tab: Tab; onTab: (tab: Tab) => void }) {
  return (
    <div class="tm-tabs" role="tablist">
      {TABS.map((name) => (
        <button
          type="button"
          role="tab"
          key={name}
          aria-selected={name === tab}
          onClick={() => onTab(name)}
        >
          {name}
        </button>
      ))}
    </div>
  );
}
