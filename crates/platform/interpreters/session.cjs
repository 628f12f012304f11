// A JavaScript session. It takes one piece of code at a time on the socket that its argument names.
// The block keeps these names from that code.
{
  const crypto = require("node:crypto");
  const fs = require("node:fs");
  const inspector = require("node:inspector");
  const net = require("node:net");
  const readline = require("node:readline");
  const util = require("node:util");
  const vm = require("node:vm");

  const IMAGES = { png: Buffer.from("89504e47", "hex"), jpeg: Buffer.from("ffd8ff", "hex") };
  const [RUN, TAKE] = [Symbol.for("session.run"), Symbol.for("session.take")];
  const runner = new vm.Script('globalThis[Symbol.for("session.run")]()');
  const pause = new Int32Array(new SharedArrayBuffer(4));
  const evaluator = new inspector.Session();
  /** @type {number | undefined} */
  let caller;
  /** @type {((error: unknown) => void) | undefined} */
  let abandon;
  let [count, turn] = [0, Promise.resolve()];

  /**
   * It writes at once, since the code may never let the event loop turn.
   * @param {object} event
   * @returns {boolean}
   */
  const send = (event) => {
    // An interrupt may have cut the line before this one short.
    let rest = Buffer.from(`\n${JSON.stringify(event, wellFormed)}\n`);
    while (caller !== undefined && rest.length > 0) {
      try {
        rest = rest.subarray(fs.writeSync(caller, rest));
      } catch (error) {
        if (/** @type {NodeJS.ErrnoException} */ (error).code !== "EAGAIN") return false;
        Atomics.wait(pause, 0, 0, 1);
      }
    }
    return true;
  };

  /** @type {(key: string, value: unknown) => unknown} */
  const wellFormed = (_, value) => (typeof value === "string" ? Buffer.from(value).toString() : value);

  /** @type {(value: unknown, isMain: boolean) => void} */
  const show = (value, isMain) => {
    /** @type {Record<string, unknown>} */
    const forms = { text: util.inspect(value) };
    if (value instanceof Uint8Array) {
      const kind = Object.entries(IMAGES).find(([, start]) => start.equals(value.subarray(0, start.length)));
      if (kind) forms[kind[0]] = Buffer.from(value).toString("base64");
    } else if (Array.isArray(value) || value?.constructor === Object) {
      try {
        forms.json = JSON.parse(JSON.stringify(value));
      } catch {
        // It has a cycle, or a BigInt.
      }
    }
    send({ type: "result", is_main_result: isMain, ...forms });
  };

  /** @type {(thrown: unknown) => void} */
  const report = (thrown) => {
    const error = util.types.isNativeError(thrown) ? thrown : { name: "Error", message: util.inspect(thrown), stack: "" };
    const traceback = String(error.stack).split(/\n +at Session\.post /)[0];
    send({ type: "error", name: String(error.name), value: String(error.message), traceback });
  };

  /** @type {(remote: inspector.Runtime.RemoteObject) => unknown} */
  const valueOf = ({ objectId, value, unserializableValue }) => {
    if (objectId === undefined) return unserializableValue ? vm.runInThisContext(unserializableValue) : value;
    const functionDeclaration = 'function (it) { globalThis[Symbol.for("session.take")] = it; }';
    evaluator.post("Runtime.callFunctionOn", { objectId, functionDeclaration, arguments: [{ objectId }] });
    evaluator.post("Runtime.releaseObject", { objectId });
    return Reflect.get(globalThis, TAKE);
  };

  /**
   * V8's console mode allows `await` at the top, and a `let` or a `const` that is declared again.
   * @param {string} code
   * @returns {Promise<unknown>}
   */
  const evaluate = (code) =>
    new Promise((resolve, reject) => {
      const interrupted = Object.assign(new Error("the code was interrupted"), { name: "Interrupted", stack: "" });
      const settings = { expression: `${code}\n//# sourceURL=code-${count}`, replMode: true, awaitPromise: true };
      abandon = () => reject(interrupted);
      Reflect.set(globalThis, RUN, () =>
        evaluator.post("Runtime.evaluate", settings, (failure, given) => {
          const answer = /** @type {inspector.Runtime.EvaluateReturnType} */ (given);
          if (failure) reject(interrupted);
          else if (answer.exceptionDetails?.exception) reject(valueOf(answer.exceptionDetails.exception));
          else resolve([valueOf(answer.result)]);
        }),
      );
      try {
        runner.runInThisContext({ breakOnSigint: true });
      } catch {
        reject(interrupted);
      }
    });

  /** @type {(socket: net.Socket, line: string) => Promise<void>} */
  const serve = async (socket, line) => {
    /** @type {{ code: string, env: Record<string, string> }} */
    const { code, env } = JSON.parse(line);
    caller = Reflect.get(socket, "_handle")?.fd;
    // This fails if the caller has not waited for its turn.
    if (caller === undefined || !send({ type: "started", count: count + 1 })) return;
    count += 1;
    spare = 0;
    const earlier = Object.keys(env).map((name) => /** @type {const} */ ([name, process.env[name]]));
    Object.assign(process.env, env);
    try {
      const [value] = /** @type {unknown[]} */ (await evaluate(code));
      if (value !== undefined) show(value, true);
    } catch (error) {
      report(error);
    }
    for (const [name, value] of earlier) {
      if (value === undefined) Reflect.deleteProperty(process.env, name);
      else process.env[name] = value;
    }
    send({ type: "done" });
  };

  // Neither V8's generator nor OpenSSL's can be reseeded, so in a copy of a VM they would repeat what they
  // give in the original. These draw from the kernel's, and keep nothing from one piece of code to the next.
  const device = fs.openSync("/dev/urandom", "r");
  const numbers = new Uint32Array(2048);
  let spare = 0;

  /** @type {<T extends ArrayBuffer | ArrayBufferView>(target: T) => T} */
  const fill = (target) => {
    const bytes = ArrayBuffer.isView(target) ? new Uint8Array(target.buffer, target.byteOffset, target.byteLength) : new Uint8Array(target);
    for (let at = 0; at < bytes.length; ) at += fs.readSync(device, bytes, at, bytes.length - at, null);
    return target;
  };

  Math.random = () => {
    spare = (spare || fill(numbers).length) - 2;
    return ((numbers[spare] >>> 11) * 2 ** 32 + numbers[spare + 1]) / 2 ** 53;
  };

  const uuid = () => {
    const bytes = fill(Buffer.alloc(16));
    [bytes[6], bytes[8]] = [(bytes[6] & 0x0f) | 0x40, (bytes[8] & 0x3f) | 0x80];
    return bytes.toString("hex").replace(/(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");
  };

  /**
   * Node's own function still checks the arguments. `redo` then gives the answer in place of its.
   * @type {(owner: object, name: string, redo: (answer: never, ...given: never[]) => unknown) => void}
   */
  const replace = (owner, name, redo) => {
    const original = Reflect.get(owner, name).bind(owner);
    Reflect.set(owner, name, (/** @type {unknown[]} */ ...given) => {
      const again = (/** @type {unknown} */ answer) => Reflect.apply(redo, undefined, [answer, ...given]);
      if (typeof given.at(-1) !== "function") return again(original(...given));
      const done = /** @type {(...all: unknown[]) => void} */ (given.pop());
      return original(...given, (/** @type {unknown} */ error, /** @type {unknown} */ answer) => (error ? done(error) : done(null, again(answer))));
    });
  };

  /** @type {(target: ArrayBuffer | NodeJS.TypedArray, _: unknown, offset?: number, size?: number) => unknown} */
  const fillPart = (target, _, offset = 0, size = undefined) => {
    const whole = ArrayBuffer.isView(target) ? target : new Uint8Array(target);
    const each = whole.BYTES_PER_ELEMENT ?? 1;
    fill(new Uint8Array(whole.buffer, whole.byteOffset + offset * each, size === undefined ? whole.byteLength - offset * each : size * each));
    return target;
  };

  /** @type {(_: number, first: number, second?: number) => number} */
  const integer = (_, first, second) => {
    const [least, range] = second === undefined ? [0, first] : [first, second - first];
    return least + Number(BigInt(`0x${fill(Buffer.alloc(16)).toString("hex")}`) % BigInt(range));
  };

  replace(crypto, "randomBytes", fill);
  replace(crypto, "randomFill", fillPart);
  replace(crypto, "randomFillSync", fillPart);
  replace(crypto, "randomInt", integer);
  replace(crypto, "randomUUID", uuid);
  replace(crypto.webcrypto, "getRandomValues", fill);
  replace(crypto.webcrypto, "randomUUID", uuid);
  require("node:module").syncBuiltinESMExports();

  for (const type of /** @type {const} */ (["stdout", "stderr"])) {
    const decoder = new TextDecoder();
    Reflect.set(process[type], "write", (/** @type {string | Uint8Array} */ chunk, /** @type {unknown[]} */ ...rest) => {
      send({ type, text: typeof chunk === "string" ? chunk : decoder.decode(chunk, { stream: true }) });
      const done = rest.at(-1);
      if (typeof done === "function") process.nextTick(done);
      return true;
    });
  }
  Reflect.set(globalThis, "display", (/** @type {unknown[]} */ ...values) => values.forEach((it) => show(it, false)));
  // Code that the inspector has compiled cannot use `import` itself.
  Reflect.set(globalThis, "importModule", (/** @type {string} */ name) => import(name));
  process.on("SIGINT", () => abandon?.(undefined));
  process.on("uncaughtException", report);
  evaluator.connect();

  const usual = process.umask(0o077);
  const listener = net.createServer({ allowHalfOpen: true }, (socket) => {
    socket.on("error", () => {});
    socket.on("end", () => (turn = turn.then(() => void socket.destroy())));
    readline.createInterface({ input: socket }).on("error", () => {}).once("line", (line) => {
      const end = () => void ((caller = undefined), socket.destroy());
      turn = turn.then(() => serve(socket, line)).then(end, end);
    });
  });
  listener.on("error", (error) => (fs.writeSync(2, error.message), process.exit(1)));
  listener.listen(process.argv.pop(), () => (process.umask(usual), fs.writeSync(1, "\0")));
}
