/** The answers that `report/transcript.py` took down. */

import { keyOf } from "../channel";

export interface Entry<Parameters = never, Result = never> {
  parameters: Parameters;
  result: Result & { buffers: DataView[] };
}

export class LeftOut extends Error {
  constructor(what = "This") {
    super(`${what} is not in this report.`);
  }
}

/** Those of one scope: a trace, one of its ranks, or a comparison. */
export class Transcript {
  private readonly byKey = new Map<string, Entry>();
  private readonly byRequest = new Map<string, Entry[]>();

  add(request: string, entry: Entry): void {
    this.byKey.set(keyOf(request, entry.parameters), entry);
    if (!this.byRequest.has(request)) this.byRequest.set(request, []);
    this.byRequest.get(request)?.push(entry);
  }

  find<Result>(request: string, parameters: object = {}): Result | undefined {
    return this.byKey.get(keyOf(request, parameters))?.result;
  }

  get<Result>(request: string, parameters: object = {}, what?: string): Result {
    const result = this.find<Result>(request, parameters);
    if (result === undefined) throw new LeftOut(what);
    return result;
  }

  all<Parameters, Result>(request: string): Entry<Parameters, Result>[] {
    return this.byRequest.get(request) ?? [];
  }
}

/** By scope. The first is the one to open. */
export async function readTranscripts(base64: string): Promise<Map<number, Transcript>> {
  const stream = new Blob([bytesOf(base64)]).stream().pipeThrough(new DecompressionStream("gzip"));
  const transcripts = new Map<number, Transcript>();
  for (const line of (await new Response(stream).text()).split("\n").filter(Boolean)) {
    const [scope, request, parameters, result, encoded] = JSON.parse(line);
    const buffers = encoded.map((buffer: string) => new DataView(bytesOf(buffer).buffer));
    if (!transcripts.has(scope)) transcripts.set(scope, new Transcript());
    transcripts.get(scope)?.add(request, { parameters, result: { ...result, buffers } } as Entry);
  }
  return transcripts;
}

function bytesOf(base64: string): Uint8Array<ArrayBuffer> {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
}
