// Uses E2B's JavaScript packages as a program written for E2B would.

import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";

import { Sandbox as Interpreter } from "@e2b/code-interpreter";
import { AuthenticationError, CommandExitError, FileNotFoundError, Sandbox, TimeoutError } from "e2b";

// Without these, the packages would call the hosted service.
for (const name of ["E2B_API_URL", "E2B_SANDBOX_URL"]) assert.match(process.env[name], /^http:\/\/127\.0\.0\.1:/);
const patient = { requestTimeoutMs: 300_000, timeoutMs: 900_000 };

async function eventually(isSo) {
  for (let tries = 0; !(await isSo()); tries++) {
    assert(tries < 1000);
    await sleep(200);
  }
}

const listed = async (query) => (await Sandbox.list({ query }).nextItems()).map((it) => it.sandboxId);

async function commands({ commands, pty }) {
  const result = await commands.run("echo $A $B; pwd; echo err >&2", { envs: { B: "b" } });
  assert.deepEqual([result.stdout, result.stderr], ["a b\n/home/user\n", "err\n"]);
  await assert.rejects(commands.run("exit 3"), (it) => it instanceof CommandExitError && it.exitCode === 3);
  await assert.rejects(commands.run("sleep 1000", { timeoutMs: 2000 }), TimeoutError);
  await eventually(async () => (await commands.list()).length === 0);
  const cat = await commands.run("cat", { background: true, stdin: true });
  assert.equal((await commands.list())[0].pid, cat.pid);
  await cat.disconnect();
  const again = await commands.connect(cat.pid);
  await commands.sendStdin(cat.pid, "one");
  await commands.closeStdin(cat.pid);
  assert.equal((await again.wait()).stdout, "one");
  const sleeper = await commands.run("sleep 1000", { background: true });
  assert(await sleeper.kill());
  await assert.rejects(sleeper.wait(), CommandExitError);
  assert(!(await sleeper.kill()));
  let screen = "";
  const terminal = await pty.create({ rows: 24, cols: 80, onData: (data) => (screen += Buffer.from(data)) });
  await pty.resize(terminal.pid, { rows: 30, cols: 100 });
  await pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
  await terminal.wait();
  assert.match(screen, /30 100/);
}

async function files({ files, commands }) {
  assert.equal((await files.write("notes/a.txt", "héllo")).path, "/home/user/notes/a.txt");
  assert.equal(await files.read("notes/a.txt"), "héllo");
  const content = new Uint8Array(500_000).map((_, at) => at);
  await files.write("/tmp/packed", content.buffer, { gzip: true, user: "nobody" });
  assert.deepEqual(await files.read("/tmp/packed", { format: "bytes" }), content);
  await files.write([{ path: "notes/deep/b c.txt", data: "b" }, { path: "/tmp/c", data: "" }]);
  assert.deepEqual((await files.list("notes", { depth: 2 })).map((it) => it.name), ["a.txt", "deep", "b c.txt"]);
  const { type, size, owner } = await files.getInfo("/tmp/packed");
  assert.deepEqual([type, size, owner], ["file", 500_000, "nobody"]);
  assert.deepEqual([await files.makeDir("seen"), await files.makeDir("seen")], [true, false]);
  assert.equal((await files.rename("notes/a.txt", "moved/a.txt")).name, "a.txt");
  await files.remove("notes");
  assert(!(await files.exists("notes")));
  await assert.rejects(files.read("notes/a.txt"), FileNotFoundError);
  const events = [];
  const watch = await files.watchDir("seen", (it) => events.push(`${it.type} ${it.name}`));
  await commands.run("cd seen; echo a >a; rm a");
  await eventually(() => events.length >= 3);
  assert.deepEqual(events, ["create a", "write a", "remove a"]);
  await watch.stop();
}

async function life(box) {
  const { metadata, state, templateId } = await box.getInfo();
  assert.deepEqual([metadata, state, templateId], [{ for: "a b&c" }, "running", "base"]);
  assert.deepEqual(await listed({ metadata: { for: "a b&c" } }), [box.sandboxId]);
  const [sample] = await box.getMetrics();
  assert(sample.memUsed > 0 && sample.memUsed < sample.memTotal);
  await box.files.write("/dev/shm/state", "kept");
  assert.deepEqual([await box.pause(), await box.pause(), await box.isRunning()], [true, false, false]);
  assert.deepEqual(await listed({ state: ["paused"] }), [box.sandboxId]);
  assert.equal(await (await Sandbox.connect(box.sandboxId)).files.read("/dev/shm/state"), "kept");
  const { snapshotId } = await box.createSnapshot();
  assert.equal((await box.listSnapshots().nextItems())[0].snapshotId, snapshotId);
  const restored = await Sandbox.create(snapshotId);
  assert(await Sandbox.deleteSnapshot(snapshotId));
  assert.equal(await restored.files.read("/dev/shm/state"), "kept");
  await restored.setTimeout(1000);
  await eventually(async () => !(await restored.isRunning()));
  assert.deepEqual([await box.kill(), await Sandbox.kill(box.sandboxId)], [true, false]);
}

async function interpreter() {
  const box = await Interpreter.create(patient);
  const javascript = { language: "javascript", timeoutMs: 200_000 };
  await box.runCode("let x = 41", javascript);
  const execution = await box.runCode("console.log('hello'); x + 1", javascript);
  assert.deepEqual([execution.text, execution.logs.stdout], ["42", ["hello\n"]]);
  const context = await box.createCodeContext({ cwd: "/tmp" });
  assert.equal((await box.runCode("1 / 0", { context })).error.name, "ZeroDivisionError");
  assert.deepEqual((await box.runCode("{'a': 1}", { context })).results[0].json, { a: 1 });
  await box.restartCodeContext(context);
  await box.removeCodeContext(context);
  assert.deepEqual((await box.listCodeContexts()).map((it) => it.language), ["javascript"]);
  await box.kill();
}

await assert.rejects(Sandbox.create({ apiKey: "fst_wrong" }), AuthenticationError);
const box = await Sandbox.create({ metadata: { for: "a b&c" }, envs: { A: "a" }, ...patient });
for (const part of [commands, files, life, interpreter]) await part(box);
console.log("done");
