// One VM.

import { NotFoundError, TimedOutError } from "./errors.js";
import { type Chunk, type Command, type Options, Process, Progress, type Result, conclude, words } from "./processes.js";
import type { Body, Transport } from "./transport.js";
import type * as wire from "./wire.js";

/** At the end of the block of an `await using`, it is deleted. */
export class Sandbox implements AsyncDisposable {
  readonly id: string;
  readonly #transport: Transport;
  readonly #path: string;

  /** @param info As of its creation, or of the last `refresh`, `update` or `rollback`. */
  constructor(transport: Transport, public info: wire.SandboxInfo) {
    this.id = info.id;
    this.#transport = transport;
    this.#path = `sandboxes/${info.id}`;
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.delete().catch((error: unknown) => {
      if (!(error instanceof NotFoundError)) throw error;
    });
  }

  delete(): Promise<void> {
    return this.#transport.send("DELETE", this.#path);
  }

  async refresh(): Promise<wire.SandboxInfo> {
    return (this.info = await this.#transport.send<wire.SandboxInfo>("GET", this.#path));
  }

  /** Resizes it, or changes its policy, code disks, labels, variables or lifetime. */
  async update(change: wire.Change): Promise<void> {
    this.info = await this.#transport.call("PATCH", this.#path, change);
  }

  /** Saves it to the disk and frees its memory. Its next use wakes it. */
  async sleep(): Promise<void> {
    this.info = await this.#transport.send("POST", `${this.#path}/sleep`);
  }

  /** Runs a command and waits for it. Aborting kills it. */
  async exec(command: Command, { check, signal, ...options }: Options = {}): Promise<Result> {
    const wish = { command: words(command), ...options };
    const { exit, ...output } = await this.#transport.call<wire.ExecResult>("POST", `${this.#path}/exec`, wish, signal);
    return conclude(exit, output, check);
  }

  /** Runs a command and gives its output as it comes. Leaving the loop kills it. */
  async *stream(command: Command, { check, signal, ...options }: Options = {}): AsyncGenerator<Chunk, void> {
    const body = JSON.stringify({ command: words(command), ...options });
    const exit = yield* new Progress().follow(this.#transport.events("POST", `${this.#path}/exec/stream`, { body, signal }));
    conclude(exit, { stdout: "", stderr: "", truncated: false }, check);
  }

  /** Starts a command in the background. It can be written to if it is `interactive` or has a `terminal`. */
  async spawn(command: Command, options: Omit<wire.Exec, "command"> = {}): Promise<Process> {
    const { id } = await this.#transport.call<wire.ProcessInfo>("POST", `${this.#path}/processes`, { command: words(command), ...options });
    return this.process(id);
  }

  /** Joins a command that `spawn` has started. */
  process(id: string): Process {
    return new Process(this.#transport, this.#path, id);
  }

  processes(): Promise<wire.ProcessInfo[]> {
    return this.#transport.items(`${this.#path}/processes`);
  }

  /** Runs code in a session that keeps its variables. What the code throws is the result's `error`. */
  async runCode(code: string, { signal, ...options }: Omit<wire.Code, "code"> & Pick<Options, "signal"> = {}): Promise<wire.Execution> {
    const execution = await this.#transport.call<wire.Execution>("POST", `${this.#path}/code`, { code, ...options }, signal);
    if (execution.timed_out) throw new TimedOutError("the code has been interrupted at its timeout");
    return execution;
  }

  endSession(language: wire.Language = "python", session = "default"): Promise<void> {
    return this.#transport.send("DELETE", `${this.#path}/sessions/${language}-${encodeURIComponent(session)}`);
  }

  readFile(path: string): Promise<Buffer> {
    return this.#transport.bytes("GET", `${this.#path}/files`, { query: { path } });
  }

  /** Reads a file a piece at a time. */
  streamFile(path: string): AsyncGenerator<Buffer> {
    return this.#transport.chunks("GET", `${this.#path}/files`, { query: { path } });
  }

  /** Writes text, bytes or a stream, and makes its folders. It appears only once it is whole. */
  writeFile(path: string, body: Body, { mode }: { mode?: number } = {}): Promise<wire.FileInfo> {
    return this.#transport.send("PUT", `${this.#path}/files`, { query: { path, mode: mode?.toString(8) }, body });
  }

  stat(path: string): Promise<wire.FileInfo> {
    return this.#transport.send("GET", `${this.#path}/files/stat`, { query: { path } });
  }

  listFiles(path: string): Promise<wire.FileInfo[]> {
    return this.#transport.items(`${this.#path}/files/list`, { path });
  }

  async makeFolder(path: string): Promise<void> {
    await this.#transport.call("POST", `${this.#path}/files/mkdir`, { path });
  }

  move(from: string, to: string, { replace = false } = {}): Promise<void> {
    return this.#transport.call("POST", `${this.#path}/files/move`, { from, to, replace });
  }

  remove(path: string, { recursive = false } = {}): Promise<void> {
    return this.#transport.send("DELETE", `${this.#path}/files`, { query: { path, recursive } });
  }

  gitClone(clone: wire.GitClone): Promise<wire.GitStatus> {
    return this.#transport.call("POST", `${this.#path}/git/clone`, clone);
  }

  gitStatus(path: string): Promise<wire.GitStatus> {
    return this.#transport.send("GET", `${this.#path}/git/status`, { query: { path } });
  }

  /** Sets secrets for later processes, or removes those that are null. Gives the names of all. */
  async setSecrets(changes: wire.SecretChanges): Promise<string[]> {
    return (await this.#transport.call<wire.SecretNames>("PATCH", `${this.#path}/secrets`, changes)).names;
  }

  /** Saves its memory and its disk. It carries on. */
  snapshot(name?: string): Promise<wire.Snapshot> {
    return this.#transport.call("POST", `${this.#path}/snapshots`, { name });
  }

  /** Gives the name of a new snapshot, of what the rollback has replaced. */
  async rollback(snapshot: string): Promise<string> {
    const { sandbox, undo } = await this.#transport.call<wire.RolledBack>("POST", `${this.#path}/rollback`, { snapshot });
    this.info = sandbox;
    return undo;
  }

  /** Starts running copies of it: all of them, or none. */
  async fork(forking: wire.Forking = {}): Promise<Sandbox[]> {
    const { sandboxes } = await this.#transport.call<wire.Forks>("POST", `${this.#path}/fork`, forking);
    return sandboxes.map((info) => new Sandbox(this.#transport, info));
  }

  /** Mounts a code disk, in place of any that is at `path`. */
  attachDisk(disk: string, path: string, { writable = false } = {}): Promise<void> {
    return this.update({ code_disks: [{ disk, path, writable }] });
  }

  /** Makes a URL by which anyone who has it reaches a port. */
  preview(port: number, options: Omit<wire.NewPreview, "port"> = {}): Promise<wire.Preview> {
    return this.#transport.call("POST", `${this.#path}/previews`, { port, ...options });
  }
}
