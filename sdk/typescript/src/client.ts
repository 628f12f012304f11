// A server, and all that is not one sandbox's.

import { spawn } from "node:child_process";
import { once } from "node:events";
import path from "node:path";
import { text } from "node:stream/consumers";

import { FiresteelError } from "./errors.js";
import { Sandbox } from "./sandbox.js";
import { type Settings, Transport } from "./transport.js";
import type * as wire from "./wire.js";

/** It fails before its end if any file cannot be read, so that the server keeps none of it. */
async function* tarOf(folder: string): AsyncGenerator<Uint8Array> {
  const tar = spawn("tar", ["-c", "-f", "-", "-C", path.resolve(folder), "."], { stdio: ["ignore", "pipe", "pipe"] });
  await once(tar, "spawn");
  const ended = Promise.all([once(tar, "close"), text(tar.stderr)]);
  yield* tar.stdout;
  const [[code], complaint] = await ended;
  if (code !== 0) throw new FiresteelError(`cannot pack ${folder}: ${complaint.trim()}`);
}

export class Client {
  readonly #transport: Transport;

  constructor(settings: Settings = {}) {
    this.#transport = new Transport(settings);
  }

  /** Closes its connections, which need not be done before a program can exit. Its sandboxes run on. */
  close(): void {
    this.#transport.close();
  }

  /** Starts a sandbox from one of `image`, `dockerfile`, `template` and `snapshot`. */
  async create({ signal, ...wish }: wire.NewSandbox & { signal?: AbortSignal }): Promise<Sandbox> {
    return new Sandbox(this.#transport, await this.#transport.call("POST", "sandboxes", wish, signal));
  }

  async sandbox(idOrName: string): Promise<Sandbox> {
    return new Sandbox(this.#transport, await this.#transport.send("GET", `sandboxes/${encodeURIComponent(idOrName)}`));
  }

  /** All, or those with a label `KEY` or `KEY=VALUE`. */
  async sandboxes(label?: string): Promise<Sandbox[]> {
    const all = await this.#transport.items<wire.SandboxInfo>("sandboxes", { label });
    return all.map((info) => new Sandbox(this.#transport, info));
  }

  snapshots(): Promise<wire.Snapshot[]> {
    return this.#transport.items("snapshots");
  }

  deleteSnapshot(name: string): Promise<void> {
    return this.#transport.send("DELETE", `snapshots/${encodeURIComponent(name)}`);
  }

  /** Makes a code disk of a local folder, and gives its id. It needs `tar` on the PATH. */
  async createDisk(folder: string): Promise<string> {
    return (await this.#transport.send<wire.Upload>("POST", "disks", { body: tarOf(folder) })).id;
  }

  /** If one with the same inputs is there, nothing is built. Without a definition, it is a ready-made one. */
  createTemplate(name: string, definition: wire.Definition = {}): Promise<wire.Template> {
    return this.#transport.call("PUT", `templates/${encodeURIComponent(name)}`, definition);
  }

  templates(): Promise<wire.Template[]> {
    return this.#transport.items("templates");
  }

  deleteTemplate(name: string): Promise<void> {
    return this.#transport.send("DELETE", `templates/${encodeURIComponent(name)}`);
  }

  /** Keeps so many VMs of a template waiting. */
  setPool(template: string, size: number): Promise<wire.PoolStatus> {
    return this.#transport.call("PUT", `pools/${encodeURIComponent(template)}`, { size });
  }

  pools(): Promise<wire.PoolStatus[]> {
    return this.#transport.items("pools");
  }

  deletePool(template: string): Promise<void> {
    return this.#transport.send("DELETE", `pools/${encodeURIComponent(template)}`);
  }
}
