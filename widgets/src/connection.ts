/** Messages to and from the kernel. The other half is `notebook/widget.py`. */

import type { AnyModel } from "@anywidget/types";

export type KernelState = "ready" | "waiting" | "queued" | "gone";

interface Reply {
  id: string;
  result?: object;
  error?: string;
}

/** A request that runs the model is queued while a cell runs, and started after it. */
type Progress = { queued: string } | { started: string; counts?: [number, number] };

export type OnProgress = (done: number, total: number) => void;

interface Pending {
  since: number;
  progress?: "queued" | "started";
  resolve: (result: never) => void;
  reject: (error: Error) => void;
  onProgress?: OnProgress;
}

const PATIENCE_MS = 700;

export class KernelGone extends Error {}

/** What answers the front end's requests: a kernel's `Connection`, or a `Report`. */
export type Answerer = Pick<Connection, "state" | "onState" | "send">;

export class Connection {
  state: KernelState = "ready";
  onState: (state: KernelState) => void = () => {};

  // Every view of a widget hears every reply, so the ids of two views must differ.
  private readonly prefix = Math.random().toString(36).slice(2);
  private sent = 0;
  private readonly pending = new Map<string, Pending>();
  private readonly firstKernel: HostKernel | null | undefined;
  private readonly timer = setInterval(() => this.update(), 250);

  constructor(private readonly model: AnyModel) {
    this.firstKernel = this.hostKernel();
    model.on("msg:custom", this.receive);
    model.on("comm_live_update", this.lose);
    model.on("comm:close", this.lose);
    // Where the host cannot tell, the kernel counts as alive.
    this.isSavedState().then(
      (isSaved) => isSaved && this.lose(),
      () => {},
    );
  }

  /** It never times out: the answer comes when the running cell lets it. */
  send<Result>(message: object, onProgress?: OnProgress): Promise<Result> {
    this.update();
    if (this.state === "gone") return Promise.reject(new KernelGone());
    const id = `${this.prefix}-${this.sent++}`;
    return new Promise((resolve, reject) => {
      this.pending.set(id, { since: Date.now(), resolve, reject, onProgress });
      try {
        this.model.send({ id, ...message });
      } catch {
        this.lose();
      }
    });
  }

  close(): void {
    clearInterval(this.timer);
    this.model.off("msg:custom", this.receive);
    this.model.off("comm_live_update", this.lose);
    this.model.off("comm:close", this.lose);
  }

  private readonly receive = (message: Reply | Progress, buffers?: ArrayBufferView[]) => {
    if ("id" in message) this.settle(message, (buffers ?? []).map(asDataView));
    else if ("queued" in message) this.note(message.queued, "queued");
    else this.note(message.started, "started");
    this.update();
    if ("started" in message && message.counts) {
      this.pending.get(message.started)?.onProgress?.(...message.counts);
    }
  };

  private note(id: string, progress: Pending["progress"]): void {
    const pending = this.pending.get(id);
    if (pending) pending.progress = progress;
  }

  private settle(reply: Reply, buffers: DataView[]): void {
    const pending = this.pending.get(reply.id);
    if (!pending) return;
    this.pending.delete(reply.id);
    if (reply.error === undefined) pending.resolve({ ...reply.result, buffers } as never);
    else pending.reject(new Error(reply.error));
  }

  private readonly lose = () => {
    this.enter("gone");
    for (const pending of this.pending.values()) pending.reject(new KernelGone());
    this.pending.clear();
  };

  private update(): void {
    if (this.state === "gone") return;
    const kernel = this.hostKernel();
    const replaced = this.firstKernel && kernel?.id !== this.firstKernel.id;
    const pending = [...this.pending.values()];
    const unstarted = pending.filter(({ progress }) => progress !== "started");
    const isLate = unstarted.some(({ since }) => Date.now() - since > PATIENCE_MS);
    if (replaced || /dead|restarting/.test(kernel?.status ?? "")) this.lose();
    else if (pending.some(({ progress }) => progress === "queued")) this.enter("queued");
    else this.enter(isLate ? "waiting" : "ready");
  }

  private enter(state: KernelState): void {
    if (state === this.state) return;
    this.state = state;
    this.onState(state);
  }

  /** A model that was restored from a notebook's file has no comm, and drops what it is sent. */
  private async isSavedState(): Promise<boolean> {
    const own = await this.model.widget_manager.get_model(this.model.get("token"));
    return (own as { comm_live?: boolean }).comm_live === false;
  }

  /** JupyterLab, Notebook 7 and VS Code show their kernel. Colab and marimo do not. */
  private hostKernel(): HostKernel | null | undefined {
    return (this.model.widget_manager as { kernel?: HostKernel | null } | undefined)?.kernel;
  }
}

/** Colab hands over a `Uint8Array` where the other hosts give a `DataView`. */
function asDataView({ buffer, byteOffset, byteLength }: ArrayBufferView): DataView {
  return new DataView(buffer, byteOffset, byteLength);
}

interface HostKernel {
  id: string;
  status: string;
}
