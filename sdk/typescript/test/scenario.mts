// Prints sdk/scenario.txt.

import assert from "node:assert";
import { mkdtempSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { Readable } from "node:stream";
import { buffer } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";

import * as firesteel from "firesteel";

const [host, token, image] = process.argv.slice(2);
const client = new firesteel.Client({ host, token });
const GIT = "git init -qb main /repo; cd /repo; git -c user.name=a -c user.email=a@b commit -qm a --allow-empty";

function say(name: string, ...values: unknown[]) {
  console.log(`${name}:`, ...values.join(" ").trim().split(/\s+/));
}

async function failure<T>(kind: new (...given: never[]) => T, work: Promise<unknown>) {
  const error = await work.catch((it: unknown) => it);
  assert(error instanceof kind, String(error));
  return error;
}

async function eventually(isSo: () => Promise<unknown>) {
  for (let tries = 0; tries < 1000 && !(await isSo()); tries++) await sleep(200);
  return Boolean(await isSo());
}

async function commands(box: firesteel.Sandbox) {
  const result = await box.exec("echo out; echo err >&2");
  say("exec", result.code, result.stdout, result.stderr);
  say("arguments", (await box.exec(["echo", "a b", "$HOME"])).stdout);
  const options = { env: { A: "yes" }, workdir: "/tmp", user: "nobody", stdin: "given" };
  say("options", (await box.exec("echo $A; pwd; whoami; cat", options)).stdout);
  const streams = { stdout: "", stderr: "" };
  for await (const { stream, data } of box.stream("echo one; echo two >&2")) streams[stream] += data;
  say("stream", streams.stdout, streams.stderr);
  const upper = await box.spawn("tr a-z A-Z", { interactive: true });
  await upper.write("hello", { close: true });
  say("background", (await box.process(upper.id).wait()).stdout, (await box.processes()).length);
  const sleeper = await box.spawn(["sleep", "1000"]);
  await sleeper.signal("TERM");
  say("signal", (await sleeper.wait({ check: false })).code);
  const shell = await box.spawn("stty -echo; stty size; read a; stty size", { terminal: { rows: 30, columns: 100 } });
  let first = "";
  for await (const { data } of shell.output()) if ((first += data)) break;
  await shell.resize(40, 120);
  await shell.write("\n");
  say("terminal", first + (await shell.wait()).stdout);
}

async function files(box: firesteel.Sandbox) {
  const [content, path] = [Buffer.from(Array.from({ length: 300000 }, (_, at) => at % 250)), "/work/a b&c?.bin"];
  const info = await box.writeFile(path, Readable.from([content]), { mode: 0o600 });
  say("write", info.mode, info.size);
  say("read", content.equals(await box.readFile(path)) && content.equals(await buffer(box.streamFile(path))));
  await box.writeFile("/work/a.txt", "text");
  await box.move("/work/a.txt", "/work/b.txt");
  await box.makeFolder("/work/folder");
  await box.remove(path);
  say("files", ...(await box.listFiles("/work")).map((it) => it.name), (await box.stat("/work/b.txt")).type);
  await box.exec(GIT);
  const { branch } = await box.gitClone({ url: "/repo", path: "/clone" });
  await box.writeFile("/clone/new.txt", "");
  const [changed] = (await box.gitStatus("/clone")).files;
  say("git", branch, changed.path, changed.status);
  say("secrets", ...(await box.setSecrets({ KEY: "hidden" })), (await box.exec("echo $KEY")).stdout);
}

async function codeAndCopies(box: firesteel.Sandbox) {
  await box.runCode("x = 41");
  let execution = await box.runCode("print('hello'); x + 1");
  say("python", execution.results[0].text, execution.stdout);
  say("python error", (await box.runCode("1 / 0")).error?.name);
  execution = await box.runCode("console.log('hello'); await 42", { language: "javascript" });
  say("javascript", execution.results[0].text, execution.stdout);
  await box.endSession("javascript");
  await box.writeFile("/state", "original");
  const copies = await box.fork({ count: 2 });
  await copies[0].writeFile("/state", "copy");
  say("fork", copies.length, (await copies[1].runCode("x + 1")).results[0].text, await box.readFile("/state"));
  await Promise.all(copies.map((it) => it.delete()));
  await box.writeFile("/state", "before");
  const { name } = await box.snapshot();
  await box.writeFile("/state", "after");
  const saved = [name, await box.rollback(name)];
  say("rollback", await box.readFile("/state"), (await client.snapshots()).filter((it) => saved.includes(it.name)).length);
  await Promise.all(saved.map((it) => client.deleteSnapshot(it)));
}

async function serving(box: firesteel.Sandbox) {
  const folder = mkdtempSync(`${tmpdir()}/app-`);
  writeFileSync(`${folder}/index.html`, "version one");
  await box.attachDisk(await client.createDisk(folder), "/app");
  await assert.rejects(client.createDisk("/nothing"), /cannot pack/);
  say("disk", await box.readFile("/app/index.html"));
  await box.exec("busybox httpd -p 8000 -h /app");
  say("preview", await (await fetch((await box.preview(8000)).url ?? "")).text());
  await box.sleep();
  say("sleep", (await box.refresh()).status, (await box.exec("echo awake")).stdout);
}

async function errors(box: firesteel.Sandbox) {
  const { result } = await failure(firesteel.ProcessExitError, box.exec("echo reason >&2; exit 3"));
  say("exit error", result.code, result.stderr);
  const late = await failure(firesteel.TimedOutError, box.exec("echo partial; sleep 1000", { timeout_seconds: 5 }));
  say("timeout error", late.result?.stdout);
  say("not found error", !!(await failure(firesteel.NotFoundError, box.readFile("/nothing"))));
  say("template error", !!(await failure(firesteel.TemplateNotFoundError, client.create({ template: "nothing" }))));
  say("quota error", !!(await failure(firesteel.CapacityError, client.create({ image, memory_mib: 4096 }))));
  say("unreachable error", !!(await failure(firesteel.UnreachableError, new firesteel.Client({ host: "unix:///nothing" }).pools())));
  const running = async () => (await box.processes()).some((it) => !it.exit && !it.error);
  const stop = new AbortController();
  const aborted = assert.rejects(box.exec("sleep 1000", { signal: stop.signal }), { name: "AbortError" });
  assert(await eventually(running));
  stop.abort();
  await aborted;
  say("cancel", await eventually(async () => !(await running())));
}

const template = await client.createTemplate("scenario", { image, memory_mib: 300 });
say("template", template.name, (await client.templates())[0].hash === template.hash);
say("pool", (await client.setPool("scenario", 1)).size, await eventually(async () => (await client.pools())[0].ready));
let id;
{
  await using box = await client.create({ template: "scenario", labels: { by: "scenario" } });
  await client.deletePool("scenario");
  [{ id }] = await client.sandboxes("by=scenario");
  say("created", box.info.status, box.info.memory_mib, id === (await client.sandbox(box.id)).id);
  for (const part of [commands, files, codeAndCopies, serving, errors]) await part(box);
}
say("local server", (await new firesteel.Client().pools()).length);
await client.deleteTemplate("scenario");
const left = await Promise.all([client.sandboxes(), client.snapshots(), client.templates()]);
say("deleted", !!(await failure(firesteel.NotFoundError, client.sandbox(id))), ...left.map((it) => it.length));
