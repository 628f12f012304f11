// Commands, and what comes of them.

import { FiresteelError, ProcessExitError, TimedOutError, UnreachableError } from "./errors.js";
import type { Transport } from "./transport.js";
import type { Exec, Exit, ProcessEvent } from "./wire.js";

/** A script for `sh -c`, or a program and its arguments. */
export type Command = string | string[];

export interface Options extends Pick<Exec, "env" | "workdir" | "user" | "timeout_seconds" | "stdin"> {
  /** Whether a code other than 0 throws ProcessExitError. By default it does. */
  check?: boolean;
  signal?: AbortSignal;
}

export interface Chunk {
  stream: "stdout" | "stderr";
  data: Buffer;
}

export interface Result {
  /** Its status, or 128 plus the number of the signal that has ended it. */
  code: number;
  stdout: string;
  stderr: string;
  /** Whether some of the output is missing. */
  truncated: boolean;
  out_of_memory: boolean;
}

export function words(command: Command): string[] {
  return typeof command === "string" ? ["sh", "-c", command] : command;
}

export function conclude(exit: Exit, output: Pick<Result, "stdout" | "stderr" | "truncated">, check = true): Result {
  const result = { code: exit.code, out_of_memory: exit.out_of_memory, ...output };
  if (exit.timed_out) throw new TimedOutError("the command has been killed at its timeout", result);
  if (check && exit.code !== 0) throw new ProcessExitError(result);
  return result;
}

/** How far the events of a process have been read. */
export class Progress {
  offset?: string;
  hasGap = false;

  async *follow(events: AsyncIterable<{ id?: string; data: ProcessEvent }>): AsyncGenerator<Chunk, Exit> {
    let exit: Exit | undefined;
    for await (const { id, data: event } of events) {
      this.offset = id ?? this.offset;
      this.hasGap ||= event.type === "gap";
      exit ??= event.exit;
      if (event.type === "error") throw new FiresteelError(event.message ?? "");
      if (event.type === "stdout" || event.type === "stderr") yield { stream: event.type, data: Buffer.from(event.data ?? "", "base64") };
    }
    if (!exit) throw new UnreachableError("the connection was lost before the command had ended");
    return exit;
  }
}

/** A command in the background. The server keeps the last 1 MiB of its output. */
export class Process {
  readonly #transport: Transport;
  readonly #path: string;
  readonly #progress = new Progress();

  constructor(transport: Transport, sandbox: string, readonly id: string) {
    this.#transport = transport;
    this.#path = `${sandbox}/processes/${encodeURIComponent(id)}`;
  }

  /** What it writes until it ends, from where the last such call stopped. */
  output({ signal }: Pick<Options, "signal"> = {}): AsyncGenerator<Chunk, Exit> {
    return this.#progress.follow(this.#transport.events("GET", `${this.#path}/output`, { query: { after: this.#progress.offset }, signal }));
  }

  /** The result has the output that `output` has not given. */
  async wait({ check, signal }: Pick<Options, "check" | "signal"> = {}): Promise<Result> {
    const [chunks, streams] = [this.output({ signal }), { stdout: [] as Buffer[], stderr: [] as Buffer[] }];
    let next;
    while (!(next = await chunks.next()).done) streams[next.value.stream].push(next.value.data);
    const [stdout, stderr] = [streams.stdout, streams.stderr].map((it) => Buffer.concat(it).toString());
    return conclude(next.value, { stdout, stderr, truncated: this.#progress.hasGap }, check);
  }

  /** Writes to its stdin or its terminal. */
  write(body: string | Uint8Array, { close = false } = {}): Promise<void> {
    return this.#transport.send("POST", `${this.#path}/stdin`, { query: { close }, body });
  }

  /** Sends it a signal such as `TERM`. */
  signal(signal: string): Promise<void> {
    return this.#transport.call("POST", `${this.#path}/signal`, { signal });
  }

  resize(rows: number, columns: number): Promise<void> {
    return this.#transport.call("POST", `${this.#path}/resize`, { rows, columns });
  }

  /** Ends it and all that it has started, and forgets its output. */
  kill(): Promise<void> {
    return this.#transport.send("DELETE", this.#path);
  }
}
