import { classes } from "../format";
import type { Token } from "../protocol";
import type { Tile } from "./tile";

/** Below a map: the top tokens of logits, or ids as text, and whose tokens those are. */
export function TokenRows({ tile, stale }: { tile: Tile; stale: boolean }) {
  const { tokens } = tile.reply;
  if (!tokens) return null;
  const { predictions, cells, variable } = tokens;
  const { rows, columns } = tile;
  const first = predictions?.[0]?.position ?? rows.start;
  return (
    <div class={classes("tm-token-rows", stale && "tm-stale")}>
      {predictions && (
        <table aria-label="Top tokens">
          <caption>
            Top tokens and their probabilities
            {first > rows.start && `, in the last ${predictions.length} rows in sight`}
          </caption>
          <tbody>
            {predictions.map(({ position, top }) => (
              <tr key={position}>
                <th scope="row">
                  <bdi>{rows.tokens?.[position - rows.start]}</bdi> <i>{position}</i>
                </th>
                {top.map(({ id, text, share }) => (
                  <td key={id} title={`id ${id}`} style={{ "--tm-share": `${100 * share}%` }}>
                    <span>
                      <Chip text={text} id={id} /> <i>{percentage(share)}</i>
                    </span>
                  </td>
                ))}
              </tr>
            ))}
          </tbody>
        </table>
      )}
      {cells?.map((texts, down) => (
        <p key={rows.start + down} class="tm-text">
          {cells.length > 1 && <i>{rows.start + down}</i>}
          {texts.map((text, across) => (
            <Chip key={columns.start + across} text={text} />
          ))}
        </p>
      ))}
      {variable && (predictions || cells || rows.tokens || columns.tokens) && (
        <p class="tm-caption">
          Tokens of <code>{variable}</code>, which fits this model's vocabulary in size.
        </p>
      )}
    </div>
  );
}

function Chip({ text, id }: { text: Token; id?: number }) {
  return text ? <bdi class="tm-token">{text}</bdi> : <i>{id === undefined ? "?" : `id ${id}`}</i>;
}

function percentage(share: number): string {
  return share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(share < 0.0995 ? 1 : 0)}%`;
}
