// Times the SDK beside node:http, in turns. Each line has a side, a call and its seconds.

import assert from "node:assert";
import http from "node:http";
import { setTimeout as sleep } from "node:timers/promises";

import { Client } from "../dist/index.js";

const [socketPath, token, turns, transfers, size] = process.argv.slice(2);
const [client, content] = [new Client({ host: `unix://${socketPath}`, token }), Buffer.alloc(Number(size), "x")];
const settings = { socketPath, agent: new http.Agent({ keepAlive: true }), headers: { authorization: `Bearer ${token}` } };

function bare(method, route, body) {
  return new Promise((resolve) => {
    const request = http.request({ ...settings, method, path: `/v1/sandboxes${route}` }, (response) => {
      const chunks = [];
      assert(response.statusCode < 300);
      response.on("data", (it) => chunks.push(it)).on("end", () => resolve(Buffer.concat(chunks)));
    });
    request.end(body);
  });
}

async function timed(name, work) {
  const [start, result] = [performance.now(), await work()];
  console.log(name, (performance.now() - start) / 1000);
  return result;
}

async function withSdk(hasFiles) {
  const box = await timed("sdk lease", () => client.create({ template: "t" }));
  await timed("sdk exec", () => box.exec(["echo", "hi"]));
  if (hasFiles) {
    await timed("sdk upload", () => box.writeFile("/file", content));
    assert.equal((await timed("sdk download", () => box.readFile("/file"))).length, size);
  }
  await timed("sdk delete", () => box.delete());
}

async function without(hasFiles) {
  const { id } = await timed("bare lease", async () => JSON.parse(await bare("POST", "", JSON.stringify({ template: "t" }))));
  await timed("bare exec", async () => JSON.parse(await bare("POST", `/${id}/exec`, JSON.stringify({ command: ["echo", "hi"] }))));
  if (hasFiles) {
    await timed("bare upload", () => bare("PUT", `/${id}/files?path=/file`, content));
    assert.equal((await timed("bare download", () => bare("GET", `/${id}/files?path=/file`))).length, size);
  }
  await timed("bare delete", () => bare("DELETE", `/${id}`));
}

for (let turn = 0; turn < turns; turn++) {
  for (const side of turn % 2 ? [without, withSdk] : [withSdk, without]) {
    while ((await client.pools())[0].ready < 4) await sleep(200);
    await sleep(200);
    await bare("GET", "");
    await client.sandboxes();
    await side(turn >= turns - transfers);
  }
}
