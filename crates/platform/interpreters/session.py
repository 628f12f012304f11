"""A Python session. It takes one piece of code at a time on the socket that its argument names."""

from __future__ import annotations

import sys

# The working folder may have files with the names of these modules.
HERE = sys.path.pop(0)

import ast
import base64
import builtins
import codecs
import contextlib
import importlib.machinery
import json
import linecache
import os
import select
import signal
import socket
import threading
import traceback
import types

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FORMS = ("html", "markdown", "latex", "svg", "png", "jpeg")
CO_COROUTINE = 0x80


class Session:
    def __init__(self) -> None:
        self.caller: socket.socket | None = None
        self.lock = threading.RLock()
        self.count = 0
        self.is_running = False
        self.machine = machine_id()
        self.loop: Any = None
        self.main = types.ModuleType("__main__")
        # Through pipes, the output of C code and of other programs is caught too.
        self.pipes: dict[int, tuple[str, codecs.IncrementalDecoder]] = {}
        for number, name in (1, "stdout"), (2, "stderr"):
            near, far = os.pipe()
            os.dup2(far, number)
            os.close(far)
            os.set_blocking(near, False)
            self.pipes[near] = name, codecs.getincrementaldecoder("utf-8")("replace")
            setattr(sys, name, os.fdopen(number, "w", 1, "utf-8", "replace", closefd=False))

    def send(self, kind: str, **fields: object) -> None:
        text = json.dumps({"type": kind, **fields}, ensure_ascii=False)
        with self.lock, contextlib.suppress(OSError):
            if self.caller:
                # An interrupt may have cut the line before this one short.
                self.caller.sendall(f"\n{text}\n".encode(errors="replace"))

    def drain(self) -> None:
        with self.lock:
            for pipe, (name, decoder) in self.pipes.items():
                with contextlib.suppress(BlockingIOError):
                    if text := decoder.decode(os.read(pipe, 1 << 20)):
                        self.send(name, text=text)

    def relay(self) -> None:
        while select.select(list(self.pipes), [], []):
            self.drain()

    def flush(self) -> None:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        self.drain()

    def display(self, *values: object, is_main_result: bool = False) -> None:
        for value in values:
            forms = describe(value)
            self.flush()
            self.send("result", is_main_result=is_main_result, **forms)

    def show_figures(self, *_: object, **__: object) -> None:
        pyplot: Any = sys.modules.get("matplotlib.pyplot")
        for number in pyplot.get_fignums() if pyplot else ():
            figure = pyplot.figure(number)
            pyplot.close(figure)
            self.display(figure)

    def find_spec(self, name: str, path: Any, _: object = None) -> Any:
        """As an import hook, it makes pyplot's `show` give results."""
        spec: Any = name == "matplotlib.pyplot" and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        load = spec.loader.exec_module

        def load_and_change(module: Any) -> None:
            load(module)
            module.show = lambda *_, **__: self.show_figures()

        spec.loader.exec_module = load_and_change
        return spec

    def interrupt(self, *_: object) -> None:
        if self.is_running:
            raise KeyboardInterrupt

    def evaluate(self, tree: Any, name: str, mode: str) -> object:
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        program = compile(tree, name, mode, flags, dont_inherit=True)
        value = eval(program, vars(self.main))
        if not program.co_flags & CO_COROUTINE:
            return value
        import asyncio

        self.loop = self.loop or asyncio.new_event_loop()
        task = self.loop.create_task(value)
        try:
            return self.loop.run_until_complete(task)
        finally:
            task.cancel()

    def run(self, code: str) -> None:
        name = f"<code {self.count}>"
        linecache.cache[name] = len(code), None, code.splitlines(keepends=True), name
        tree = ast.parse(code, name)
        last = tree.body[-1] if tree.body else None
        if isinstance(last, ast.Expr):
            tree.body.pop()
        self.evaluate(tree, name, "exec")
        if isinstance(last, ast.Expr):
            value = self.evaluate(ast.Expression(last.value), name, "eval")
            if value is not None:
                self.display(value, is_main_result=True)
                if is_figure(value) and (pyplot := sys.modules.get("matplotlib.pyplot")):
                    pyplot.close(value)
        self.show_figures()

    def report(self, error: BaseException) -> None:
        frames = error.__traceback__
        while frames and not frames.tb_frame.f_code.co_filename.startswith("<code "):
            frames = frames.tb_next
        lines = traceback.format_exception(type(error), error, frames)
        self.flush()
        self.send("error", name=type(error).__name__, value=str(error), traceback="".join(lines))

    def serve(self, caller: socket.socket) -> None:
        with caller.makefile("rb") as lines:
            request = json.loads(lines.readline())
        if self.machine != (machine := machine_id()):
            self.machine = machine
            reseed()
        # This fails if the caller has not waited for its turn.
        caller.sendall(f'{{"type":"started","count":{self.count + 1}}}\n'.encode())
        self.caller, self.count = caller, self.count + 1
        earlier = {name: os.environ[name] for name in request["env"] if name in os.environ}
        try:
            try:
                self.is_running = True
                os.environ.update(request["env"])
                self.run(request["code"])
            finally:
                self.is_running = False
        except BaseException as error:
            self.report(error)
        for name in request["env"].keys() & os.environ.keys():
            del os.environ[name]
        os.environ.update(earlier)
        self.flush()
        self.send("done")
        # A process that the code has forked may still have the socket.
        caller.shutdown(socket.SHUT_RDWR)


def machine_id() -> bytes:
    with contextlib.suppress(OSError), open("/etc/machine-id", "rb") as file:
        return file.read()
    return b""


def reseed() -> None:
    """In a copy of a VM, each generator would repeat what it gives in the original."""
    for name in "random", "numpy.random", "torch":
        if hasattr(sys.modules.get(name), "seed"):
            sys.modules[name].seed()
    if "ssl" in sys.modules:
        sys.modules["ssl"].RAND_add(os.urandom(32), 32)


def is_figure(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("matplotlib.figure"), "Figure", ()))


def describe(value: Any) -> dict[str, object]:
    forms: dict[str, object] = {"text": repr(value)}
    for form in FORMS:
        # As in a notebook, a form that fails is left out.
        with contextlib.suppress(Exception):
            data = getattr(value, f"_repr_{form}_")()
            data = data[0] if isinstance(data, tuple) else data
            if isinstance(data, (str, bytes)):
                forms[form] = data if isinstance(data, str) else base64.b64encode(data).decode()
    if is_figure(value):
        import io

        value.savefig(image := io.BytesIO(), format="png", bbox_inches="tight")
        forms["png"] = base64.b64encode(image.getvalue()).decode()
    if isinstance(value, (dict, list)):
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            text = json.dumps(value, allow_nan=False)
            forms["json"] = json.loads(text)
    return forms


def main() -> None:
    listener = socket.socket(socket.AF_UNIX)
    usual = os.umask(0o077)
    listener.bind(sys.argv.pop())
    os.umask(usual)
    listener.listen()
    host, session = os.dup(1), Session()
    vars(builtins)["display"] = session.display
    sys.modules["_session"], sys.modules["__main__"] = sys.modules["__main__"], session.main
    sys.path.insert(0, HERE)
    sys.meta_path.insert(0, session)
    signal.signal(signal.SIGINT, session.interrupt)
    threading.Thread(target=session.relay, daemon=True).start()
    os.write(host, b"\0")
    while True:
        with listener.accept()[0] as caller, contextlib.suppress(OSError, ValueError):
            session.serve(caller)
        session.caller = None


main()
