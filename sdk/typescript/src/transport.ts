// Requests, on connections that are used again.

import http from "node:http";
import https from "node:https";
import { homedir } from "node:os";
import path from "node:path";
import { Readable } from "node:stream";
import { setTimeout as sleep } from "node:timers/promises";

import { FiresteelError, TimedOutError, UnreachableError, refusal } from "./errors.js";
import type { ErrorInfo } from "./wire.js";

/** The server closes a connection that has been idle for 10 seconds. */
const IDLE_MS = 5000;
const PAUSES_MS = [200, 1000];

export interface Settings {
  /** By default FIRESTEEL_HOST, or else this user's own server. */
  host?: string;
  /** By default FIRESTEEL_TOKEN. */
  token?: string;
  /** The longest silence of the server. */
  timeout_seconds?: number;
}

export type Body = string | Uint8Array | AsyncIterable<Uint8Array>;

interface Request {
  query?: Record<string, string | number | boolean | undefined>;
  body?: Body;
  signal?: AbortSignal;
}

function usualHost(): string {
  const { FIRESTEEL_HOST, FIRESTEEL_HOME, XDG_DATA_HOME = "" } = process.env;
  const data = path.isAbsolute(XDG_DATA_HOME) ? XDG_DATA_HOME : path.join(homedir(), ".local/share");
  return FIRESTEEL_HOST || `unix://${path.resolve(FIRESTEEL_HOME || path.join(data, "firesteel"), "server.sock")}`;
}

function isWhole(body?: Body): body is string | Uint8Array | undefined {
  return typeof body !== "object" || body instanceof Uint8Array;
}

export class Transport {
  readonly #host: string;
  readonly #prefix: string;
  readonly #timeout: number;
  readonly #module: typeof http | typeof https;
  readonly #options: http.RequestOptions & { agent: http.Agent };

  constructor({ host, token, timeout_seconds }: Settings) {
    this.#host = host || usualHost();
    if (!/^(https?|unix):\/\//.test(this.#host)) {
      throw new FiresteelError(`${this.#host} does not start with https://, http:// or unix://`);
    }
    const url = this.#host.startsWith("unix:") ? undefined : new URL(this.#host);
    const secret = (token || process.env.FIRESTEEL_TOKEN)?.trim();
    this.#prefix = `${url?.pathname.replace(/\/$/, "") ?? ""}/v1/`;
    this.#timeout = (timeout_seconds ?? 0) * 1000;
    this.#module = url?.protocol === "https:" ? https : http;
    this.#options = {
      ...(url ? { hostname: url.hostname.replace(/^\[|\]$/g, ""), port: url.port } : { socketPath: this.#host.slice("unix://".length) }),
      // The agent acts on its timeout only while a connection is idle.
      agent: new this.#module.Agent({ keepAlive: true, timeout: IDLE_MS }),
      headers: secret ? { authorization: `Bearer ${secret}` } : {},
    };
  }

  close(): void {
    this.#options.agent.destroy();
  }

  #explain(error: unknown, signal?: AbortSignal): unknown {
    if (signal?.aborted) return signal.reason;
    if (error instanceof FiresteelError) return error;
    const lost = new UnreachableError(`cannot reach ${this.#host}: ${(error as Error).message}`);
    return Object.assign(lost, { cause: error });
  }

  #attempt(method: string, target: string, { body, signal }: Request): Promise<http.IncomingMessage> {
    return new Promise((resolve, reject) => {
      let response: http.IncomingMessage | undefined;
      const request = this.#module.request({ ...this.#options, method, path: target, signal }, (it) => resolve((response = it)));
      request.on("error", (error) => reject(this.#explain(error, signal)));
      if (this.#timeout) {
        const late = () => new TimedOutError(`${this.#host} has not answered in time`);
        request.setTimeout(this.#timeout, () => (response ?? request).destroy(late()));
      }
      if (isWhole(body)) return void request.end(body);
      const source = Readable.from(body).on("error", (error) => {
        reject(error);
        request.destroy();
      });
      source.pipe(request).on("close", () => source.destroy());
    });
  }

  /** It tries again only a GET, or what the server has turned away for now. */
  async #open(method: string, route: string, request: Request): Promise<http.IncomingMessage> {
    const pairs = Object.entries(request.query ?? {}).flatMap(([key, it]) => (it === undefined ? [] : `${key}=${encodeURIComponent(it)}`));
    const target = `${this.#prefix}${route}${pairs.length ? `?${pairs.join("&")}` : ""}`;
    for (const pauses = isWhole(request.body) ? [...PAUSES_MS] : []; ; await sleep(pauses.shift())) {
      let response;
      try {
        response = await this.#attempt(method, target, request);
      } catch (error) {
        if (error instanceof UnreachableError && method === "GET" && pauses.length) continue;
        throw error;
      }
      if ((response.statusCode ?? 0) < 300) return response;
      const text = (await this.#whole(response, request)).toString();
      if (response.headers["content-type"] !== "application/json") {
        throw new FiresteelError(`${this.#host} has answered ${response.statusCode} ${response.statusMessage}`);
      }
      const info = JSON.parse(text) as ErrorInfo;
      if (!info.retryable || !pauses.length) throw refusal(info);
    }
  }

  #whole(response: http.IncomingMessage, { signal }: Request): Promise<Buffer> {
    return new Promise((resolve, reject) => {
      const chunks: Buffer[] = [];
      response.on("data", (chunk: Buffer) => chunks.push(chunk));
      response.on("end", () => resolve(Buffer.concat(chunks))).on("error", (error) => reject(this.#explain(error, signal)));
    });
  }

  async bytes(method: string, route: string, request: Request): Promise<Buffer> {
    return this.#whole(await this.#open(method, route, request), request);
  }

  async *chunks(method: string, route: string, request: Request): AsyncGenerator<Buffer> {
    const response = await this.#open(method, route, request);
    try {
      yield* response;
    } catch (error) {
      throw this.#explain(error, request.signal);
    }
  }

  async send<T = void>(method: string, route: string, request: Request = {}): Promise<T> {
    const bytes = await this.bytes(method, route, request);
    return (bytes.length ? JSON.parse(bytes.toString()) : undefined) as T;
  }

  call<T = void>(method: string, route: string, wish: object, signal?: AbortSignal): Promise<T> {
    return this.send(method, route, { body: JSON.stringify(wish), signal });
  }

  async items<T>(route: string, query: Request["query"] = {}): Promise<T[]> {
    const items: T[] = [];
    let after: string | undefined;
    do {
      const page = await this.send<{ items: T[]; next: string | null }>("GET", route, { query: { ...query, after, limit: 1000 } });
      items.push(...page.items);
      after = page.next ?? undefined;
    } while (after);
    return items;
  }

  /** Each server-sent event, with its id. */
  async *events<T>(method: string, route: string, request: Request): AsyncGenerator<{ id?: string; data: T }> {
    const decoder = new TextDecoder();
    let rest = "";
    for await (const chunk of this.chunks(method, route, request)) {
      const blocks = (rest + decoder.decode(chunk, { stream: true })).split("\n\n");
      rest = blocks.pop() ?? "";
      for (const lines of blocks.map((it) => it.split("\n"))) {
        const [id, data] = ["id: ", "data: "].map((name) => lines.find((it) => it.startsWith(name))?.slice(name.length));
        if (data) yield { id, data: JSON.parse(data) as T };
      }
    }
  }
}
