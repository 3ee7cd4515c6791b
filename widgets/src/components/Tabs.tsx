interface Props {
  tabs: string[];
  tab: string;
  onTab: (tab: string) => void;
}

export function Tabs({ tabs, tab, onTab }: Props) {
  return (
    <div class="tm-tabs" role="tablist">
      {tabs.map((name) => (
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
