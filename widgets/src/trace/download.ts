import type { Channel } from "../channel";
import type { Action } from "../components/Actions";
import type { Download } from "../protocol";

/** Fetch a file from the kernel a chunk at a time, and hand it to the browser. */
export async function download(
  channel: Channel,
  { ticket, name }: Download,
  tell: (progress: string) => void,
): Promise<string> {
  const parts: Blob[] = [];
  let size = 0;
  for (;;) {
    const { done, buffers } = await channel.ask("chunk", { ticket });
    if (done) break;
    // The browser may move a blob to disk, which it cannot do with a buffer.
    const part = new Blob(buffers as BlobPart[]);
    parts.push(part);
    size += part.size;
    tell(`${Math.round(size / 1e6)} MB so far…`);
  }
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(parts));
  link.download = name;
  // VS Code saves the file itself, and only if the click reaches its page's body.
  document.body.append(link);
  link.click();
  link.remove();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  return `Downloaded ${name}`;
}

export function reporting(channel: Channel): Action {
  return {
    label: "Report",
    title: "Download one HTML file that opens with no kernel and no network",
    async run(tell) {
      tell("Waiting for the report…");
      return download(channel, await channel.ask("report", {}), tell);
    },
  };
}
