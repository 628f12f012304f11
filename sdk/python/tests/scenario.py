"""Prints sdk/scenario.txt. With `async` as its last argument, it goes through the asyncio classes."""

import asyncio
import inspect
import io
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import firesteel

host, token, image, *mode = sys.argv[1:]
loop = asyncio.new_event_loop()
GIT = "git init -qb main /repo; cd /repo; git -c user.name=a -c user.email=a@b commit -qm a --allow-empty"


class Waited:
    """Waits for each call of an asynchronous object."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        found = getattr(self.inner, name)
        return (lambda *args, **kwargs: plain(found(*args, **kwargs))) if callable(found) else found

    def __enter__(self):
        return plain(self.inner.__aenter__())

    def __exit__(self, *error):
        return plain(self.inner.__aexit__(*error))

    def __iter__(self):
        return self

    def __next__(self):
        if (item := loop.run_until_complete(anext(self.inner, None))) is None:
            raise StopIteration
        return item


def plain(value):
    if inspect.iscoroutine(value):
        return plain(loop.run_until_complete(value))
    if isinstance(value, list):
        return [plain(it) for it in value]
    is_ours = isinstance(value, (firesteel.AsyncClient, firesteel.AsyncSandbox, firesteel.AsyncProcess))
    return Waited(value) if is_ours or inspect.isasyncgen(value) else value


def connect(*args):
    return Waited(firesteel.AsyncClient(*args)) if mode else firesteel.Client(*args)


def say(name, *values):
    words = (str(it).lower() if isinstance(it, bool) else str(it) for it in values)
    print(f"{name}:", *" ".join(words).split(), flush=True)


def failure(kind, work, *args, **kwargs):
    try:
        work(*args, **kwargs)
    except kind as error:
        return error
    raise AssertionError(f"no {kind}")


def eventually(is_so):
    deadline = time.monotonic() + 200
    while not is_so() and time.monotonic() < deadline:
        time.sleep(0.2)
    return bool(is_so())


def commands(box):
    result = box.exec("echo out; echo err >&2")
    say("exec", result.code, result.stdout, result.stderr)
    say("arguments", box.exec(["echo", "a b", "$HOME"]).stdout)
    result = box.exec("echo $A; pwd; whoami; cat", env={"A": "yes"}, workdir="/tmp", user="nobody", stdin="given")
    say("options", result.stdout)
    streams = {"stdout": b"", "stderr": b""}
    for stream, data in box.stream("echo one; echo two >&2"):
        streams[stream] += data
    say("stream", *(it.decode() for it in streams.values()))
    upper = box.spawn("tr a-z A-Z", interactive=True)
    upper.write("hello", close=True)
    say("background", box.process(upper.id).wait().stdout, len(box.processes()))
    sleeper = box.spawn(["sleep", "1000"])
    sleeper.signal("TERM")
    say("signal", sleeper.wait(check=False).code)
    shell = box.spawn("stty -echo; stty size; read a; stty size", terminal={"rows": 30, "columns": 100})
    first = next(iter(shell.output())).data.decode()
    shell.resize(40, 120)
    shell.write("\n")
    say("terminal", first + shell.wait().stdout)


def files(box):
    content, path = bytes(range(250)) * 1200, "/work/a b&c?.bin"
    info = box.write_file(path, io.BytesIO(content), mode=0o600)
    say("write", info["mode"], info["size"])
    say("read", box.read_file(path) == content == b"".join(box.stream_file(path)))
    box.write_file("/work/a.txt", "text")
    box.move("/work/a.txt", "/work/b.txt")
    box.make_folder("/work/folder")
    box.remove(path)
    say("files", *(it["name"] for it in box.list_files("/work")), box.stat("/work/b.txt")["type"])
    box.exec(GIT)
    branch = box.git_clone(url="/repo", path="/clone")["branch"]
    box.write_file("/clone/new.txt", b"")
    (changed,) = box.git_status("/clone")["files"]
    say("git", branch, changed["path"], changed["status"])
    say("secrets", *box.set_secrets({"KEY": "hidden"}), box.exec("echo $KEY").stdout)


def code_and_copies(client, box):
    box.run_code("x = 41")
    execution = box.run_code("print('hello'); x + 1")
    say("python", execution["results"][0]["text"], execution["stdout"])
    say("python error", box.run_code("1 / 0")["error"]["name"])
    execution = box.run_code("console.log('hello'); await 42", "javascript")
    say("javascript", execution["results"][0]["text"], execution["stdout"])
    box.end_session("javascript")
    box.write_file("/state", "original")
    copies = box.fork(count=2)
    copies[0].write_file("/state", "copy")
    say("fork", len(copies), copies[1].run_code("x + 1")["results"][0]["text"], box.read_file("/state").decode())
    for copy in copies:
        copy.delete()
    box.write_file("/state", "before")
    name = box.snapshot()["name"]
    box.write_file("/state", "after")
    saved = [name, box.rollback(name)]
    say("rollback", box.read_file("/state").decode(), sum(it["name"] in saved for it in client.snapshots()))
    for name in saved:
        client.delete_snapshot(name)


def serving(client, box):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "index.html").write_text("version one")
        box.attach_disk(client.create_disk(folder), "/app")
    say("disk", box.read_file("/app/index.html").decode())
    box.exec("busybox httpd -p 8000 -h /app")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    say("preview", opener.open(box.preview(8000)["url"]).read().decode())
    box.sleep()
    say("sleep", box.refresh()["status"], box.exec("echo awake").stdout)


def errors(client, box):
    result = failure(firesteel.ProcessExitError, box.exec, "echo reason >&2; exit 3").result
    say("exit error", result.code, result.stderr)
    late = failure(firesteel.TimedOutError, box.exec, "echo partial; sleep 1000", timeout_seconds=5)
    say("timeout error", late.result.stdout)
    say("not found error", bool(failure(firesteel.NotFoundError, box.read_file, "/nothing")))
    say("template error", bool(failure(firesteel.TemplateNotFoundError, client.create, template="nothing")))
    say("quota error", bool(failure(firesteel.CapacityError, client.create, image=image, memory_mib=4096)))
    say("unreachable error", bool(failure(firesteel.UnreachableError, connect("unix:///nothing").pools)))

    def running():
        return [it for it in box.processes() if not it["exit"] and not it["error"]]

    if mode:
        task = loop.create_task(box.inner.exec("sleep 1000"))
        assert eventually(running)
        task.cancel()
        loop.run_until_complete(asyncio.wait([task]))
    else:
        chunks = box.stream("echo a; sleep 1000")
        assert next(chunks) and running()
        chunks.close()
    say("cancel", eventually(lambda: not running()))


with connect(host, token) as client:
    template = client.create_template("scenario", {"image": image, "memory_mib": 300})
    say("template", template["name"], client.templates() == [template])
    say("pool", client.set_pool("scenario", 1)["size"], eventually(lambda: client.pools()[0]["ready"]))
    with client.create(template="scenario", labels={"by": "scenario"}) as box:
        client.delete_pool("scenario")
        (listed,) = client.sandboxes("by=scenario")
        say("created", box.info["status"], box.info["memory_mib"], listed.id == client.sandbox(box.id).id)
        commands(box)
        files(box)
        code_and_copies(client, box)
        serving(client, box)
        errors(client, box)
    say("local server", len(connect().pools()))
    client.delete_template("scenario")
    is_gone = bool(failure(firesteel.NotFoundError, box.refresh))
    say("deleted", is_gone, len(client.sandboxes()), len(client.snapshots()), len(client.templates()))
