"""Uses E2B's Python packages as a program written for E2B would."""

import asyncio
import io
import os
import time

import e2b
import e2b_code_interpreter
from e2b import Sandbox, SandboxQuery, SandboxState

# Without these, the packages would call the hosted service.
assert all(os.environ[name].startswith("http://127.0.0.1:") for name in ("E2B_API_URL", "E2B_SANDBOX_URL"))
PATIENT = {"request_timeout": 300}


def failure(kind, work, *args, **kwargs):
    try:
        work(*args, **kwargs)
    except kind as error:
        return error
    raise AssertionError(f"no {kind}")


def eventually(is_so):
    deadline = time.monotonic() + 200
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def listed(**query):
    return [it.sandbox_id for it in Sandbox.list(SandboxQuery(**query)).next_items()]


def commands(box):
    seen = []
    result = box.commands.run("echo $A $B; pwd; echo err >&2", envs={"B": "b"}, on_stdout=seen.append)
    assert (result.stdout, result.stderr, "".join(seen)) == ("a b\n/home/user\n", "err\n", result.stdout), result
    assert box.commands.run("whoami; pwd", user="nobody", cwd="/tmp").stdout == "nobody\n/tmp\n"
    assert failure(e2b.CommandExitException, box.commands.run, "exit 3").exit_code == 3
    failure(e2b.TimeoutException, box.commands.run, "sleep 1000", timeout=2)
    eventually(lambda: not box.commands.list())
    cat = box.commands.run("cat", background=True, stdin=True)
    assert [(it.pid, it.args[-1]) for it in box.commands.list()] == [(cat.pid, "cat")]
    cat.disconnect()
    again = box.commands.connect(cat.pid)
    again.send_stdin("one ")
    box.commands.stream_input(cat.pid, ["two ", b"three"])
    again.close_stdin()
    assert again.wait().stdout == "one two three"
    sleeper = box.commands.run("sleep 1000", background=True)
    assert sleeper.kill() and failure(e2b.CommandExitException, sleeper.wait) and not sleeper.kill()
    terminal, screen = box.pty.create(e2b.PtySize(rows=24, cols=80)), []
    box.pty.resize(terminal.pid, e2b.PtySize(rows=30, cols=100))
    box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    terminal.wait(on_pty=screen.append)
    assert b"30 100" in b"".join(screen), screen


def files(box):
    files = box.files
    assert files.write("notes/a.txt", "héllo").path == "/home/user/notes/a.txt"
    assert files.read("~/notes/a.txt") == "héllo"
    content = bytes(range(256)) * 2000
    files.write("/tmp/plain", io.BytesIO(content), user="nobody")
    files.write("/tmp/packed", content, gzip=True)
    assert files.read("/tmp/plain", format="bytes") == content == b"".join(files.read("/tmp/packed", format="stream"))
    written = files.write_files([{"path": "notes/deep/b c.txt", "data": "b"}, {"path": "/tmp/c", "data": b""}])
    assert [it.name for it in written] == ["b c.txt", "c"]
    assert [it.name for it in files.list("notes", depth=2)] == ["a.txt", "deep", "b c.txt"]
    info = files.get_info("/tmp/plain")
    assert (info.type, info.size, info.owner, info.permissions) == (e2b.FileType.FILE, 512000, "nobody", "-rw-r--r--")
    assert files.make_dir("seen") and not files.make_dir("seen")
    assert files.rename("notes/a.txt", "moved/a.txt").path == "/home/user/moved/a.txt"
    files.remove("notes")
    assert not files.exists("notes") and files.exists("moved")
    failure(e2b.FileNotFoundException, files.read, "notes/a.txt")
    watch, events = files.watch_dir("seen", recursive=True), []
    box.commands.run("cd seen; echo a >a; mv a b; rm b")
    eventually(lambda: events.extend((it.type.value, it.name) for it in watch.get_new_events()) or len(events) >= 5)
    assert events == [("create", "a"), ("write", "a"), ("rename", "a"), ("create", "b"), ("remove", "b")], events
    watch.stop()


def life(box):
    info = box.get_info()
    assert (info.metadata, info.state, info.template_id) == ({"for": "a b&c"}, SandboxState.RUNNING, "base")
    assert 850 < (info.end_at - info.started_at).total_seconds() < 960
    assert listed(metadata={"for": "a b&c"}) == [box.sandbox_id] and not listed(metadata={"for": "other"})
    (sample,) = box.get_metrics()
    assert 0 < sample.mem_used < sample.mem_total < 400 << 20 and 0 < sample.disk_used < sample.disk_total
    box.files.write("/dev/shm/state", "kept")
    assert box.pause() and not box.pause() and not box.is_running()
    assert listed(state=[SandboxState.PAUSED]) == [box.sandbox_id]
    failure(e2b.SandboxNotRunningException, box.commands.run, "true")
    assert Sandbox.connect(box.sandbox_id, timeout=900).files.read("/dev/shm/state") == "kept"
    snapshot = box.create_snapshot().snapshot_id
    assert [it.snapshot_id for it in box.list_snapshots().next_items()] == [snapshot]
    restored, (fork,) = Sandbox.create(snapshot, lifecycle={"on_timeout": "pause", "auto_resume": True}), box.fork()
    assert Sandbox.delete_snapshot(snapshot) and not Sandbox.delete_snapshot(snapshot)
    pages = Sandbox.list(limit=2)
    assert [len(pages.next_items()), len(pages.next_items()), pages.has_next] == [2, 1, False]
    assert fork.files.read("/dev/shm/state") == "kept"
    fork.set_timeout(1)
    restored.set_timeout(1)
    eventually(lambda: not fork.is_running() and not restored.is_running())
    failure(e2b.SandboxNotFoundException, fork.get_info)
    assert restored.files.read("/dev/shm/state") == "kept"
    assert restored.kill() and not restored.kill()


def interpreter():
    with e2b_code_interpreter.Sandbox.create(timeout=900, **PATIENT) as box:
        box.run_code("x = 41")
        execution = box.run_code("import os; print(os.environ['A']); x + 1", envs={"A": "a"})
        assert (execution.text, "".join(execution.logs.stdout), execution.execution_count) == ("42", "a\n", 2)
        assert box.run_code("1 / 0").error.name == "ZeroDivisionError"
        image = box.run_code("class Dot:\n def _repr_png_(self): return b'png'\ndisplay(Dot())").results[0]
        assert (image.png, image.is_main_result) == ("cG5n", False)
        failure(e2b.TimeoutException, box.run_code, "while True: pass", timeout=3)
        assert box.run_code("x").text == "41"
        context = box.create_code_context(cwd="/tmp")
        assert box.run_code("import os; y = os.getcwd(); y", context=context).text == "'/tmp'"
        assert (context.id, "/tmp") in [(it.id, it.cwd) for it in box.list_code_contexts()]
        box.restart_code_context(context)
        assert box.run_code("y", context=context).error.name == "NameError"
        box.remove_code_context(context)
        failure(e2b.NotFoundException, box.run_code, "1", context=context)


async def with_asyncio(sandbox_id):
    box, events = await e2b.AsyncSandbox.connect(sandbox_id), asyncio.Queue()
    watch = await box.files.watch_dir("seen", events.put_nowait)
    assert (await box.commands.run("mkdir seen/new; echo made")).stdout == "made\n"
    assert (await asyncio.wait_for(events.get(), 100)).name == "new"
    await watch.stop()


failure(e2b.AuthenticationException, Sandbox.create, api_key="fst_wrong")
with Sandbox.create(metadata={"for": "a b&c"}, envs={"A": "a"}, timeout=900, **PATIENT) as sandbox:
    commands(sandbox)
    files(sandbox)
    asyncio.run(with_asyncio(sandbox.sandbox_id))
    life(sandbox)
with Sandbox.create("busybox", allow_internet_access=False, **PATIENT) as sandbox:
    assert sandbox.commands.run("echo $0", shell=["sh", "-c"]).stdout == "sh\n"
interpreter()
print("done")
