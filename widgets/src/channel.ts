/** Typed requests about one trace, rank or comparison, and a memory of their answers. */

import { createContext } from "preact";
import type { ComparisonRequests } from "./comparison/protocol";
import { type Answerer, KernelGone, type OnProgress } from "./connection";
import type { ExperimentRequests } from "./experiments";
import type { Opening, TraceRequests } from "./protocol";

type Requests = TraceRequests & ExperimentRequests & ComparisonRequests;

export type Request = keyof Requests;
export type Given<Name extends Request> = Requests[Name][0];
export type Result<Name extends Request> = Requests[Name][1];

const MOST_REMEMBERED = 200;

export class Channel {
  private readonly remembered = new Map<string, unknown>();

  constructor(
    private readonly connection: Answerer,
    private readonly screen: Opening,
  ) {
    for (const { request, parameters, result } of screen.answers) {
      this.remembered.set(keyOf(request, parameters), result);
    }
  }

  /** The channel for another screen of the same widget. */
  to(screen: Opening): Channel {
    return new Channel(this.connection, screen);
  }

  /** In a report, whatever needs a kernel is absent. */
  get isReport(): boolean {
    return this.screen.report !== undefined;
  }

  get isGone(): boolean {
    return this.connection.state === "gone";
  }

  ask<Name extends Request>(request: Name, parameters: Given<Name>): Promise<Result<Name>> {
    return this.connection.send({ request, parameters, scope: this.screen.scope });
  }

  /** For a long request, whose handler counts its work with `protocol.progress`. */
  follow<Name extends Request>(
    request: Name,
    parameters: Given<Name>,
    onProgress: OnProgress,
  ): Promise<Result<Name>> {
    return this.connection.send({ request, parameters, scope: this.screen.scope }, onProgress);
  }

  /** Ask, and keep the answer for `recall`. Only for requests that change nothing. */
  async fetch<Name extends Request>(request: Name, parameters: Given<Name>): Promise<Result<Name>> {
    const result = await this.ask(request, parameters);
    this.remembered.set(keyOf(request, parameters), result);
    const [oldest] = this.remembered.keys();
    if (oldest && this.remembered.size > MOST_REMEMBERED) this.remembered.delete(oldest);
    return result;
  }

  recall<Name extends Request>(request: Name, parameters: Given<Name>): Result<Name> | undefined {
    return this.remembered.get(keyOf(request, parameters)) as Result<Name> | undefined;
  }
}

/** The same text for equal requests, in whatever order their fields were written. */
export function keyOf(request: string, parameters: unknown): string {
  return JSON.stringify([request, parameters], (_, value) =>
    value?.constructor === Object
      ? Object.fromEntries(Object.entries(value).sort(([a], [b]) => (a < b ? -1 : 1)))
      : value,
  );
}

/** What to tell the user. */
export function problemOf(error: unknown): string {
  if (error instanceof KernelGone) return "This needs the kernel, which is gone.";
  return error instanceof Error ? error.message : String(error);
}

export const ChannelContext = createContext<Channel>(undefined as never);
