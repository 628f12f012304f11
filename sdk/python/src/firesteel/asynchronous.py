"""The same calls for asyncio. Each waits on a thread of its own, and cancelling it breaks its request off."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from . import wire
from .client import Client
from .errors import NotFoundError
from .processes import Process
from .sandbox import Sandbox
from .transport import CALLER, Caller

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")

#: As many as a tenant can have requests. They are started as they are needed.
THREADS = ThreadPoolExecutor(1024, "firesteel")


def begin(caller: Caller, work: Callable[[], T]) -> Future[T]:
    def as_caller() -> T:
        CALLER.set(caller)
        return work()

    return THREADS.submit(as_caller)


def converted(
    method: Callable[Concatenate[Any, P], T], convert: Callable[[T], U]
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, U]]:
    @functools.wraps(method)
    async def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> U:
        caller = Caller()
        try:
            return convert(await asyncio.wrap_future(begin(caller, lambda: method(self._plain, *args, **kwargs))))
        except asyncio.CancelledError:
            caller.leave()
            raise

    return call


def awaited(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    return converted(method, lambda it: it)


def iterated(
    method: Callable[Concatenate[Any, P], Generator[T, None, None]],
) -> Callable[Concatenate[Any, P], AsyncGenerator[T, None]]:
    @functools.wraps(method)
    async def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> AsyncGenerator[T, None]:
        caller, items = Caller(), method(self._plain, *args, **kwargs)
        try:
            while (item := await asyncio.wrap_future(step := begin(caller, lambda: next(items, None)))) is not None:
                yield item
        finally:
            caller.leave()
            step.add_done_callback(lambda _: items.close())

    return call


class AsyncProcess:
    def __init__(self, plain: Process) -> None:
        self._plain, self.id = plain, plain.id

    output = iterated(Process.output)
    wait = awaited(Process.wait)
    write = awaited(Process.write)
    signal = awaited(Process.signal)
    resize = awaited(Process.resize)
    kill = awaited(Process.kill)


def for_asyncio(plain: list[Sandbox]) -> list["AsyncSandbox"]:
    return [AsyncSandbox(it) for it in plain]


class AsyncSandbox:
    """At the end of an `async with` block, it is deleted."""

    def __init__(self, plain: Sandbox) -> None:
        self._plain, self.id = plain, plain.id

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with contextlib.suppress(NotFoundError):
            await asyncio.shield(self.delete())

    @property
    def info(self) -> wire.SandboxInfo:
        return self._plain.info

    def process(self, id: str) -> AsyncProcess:
        return AsyncProcess(self._plain.process(id))

    delete = awaited(Sandbox.delete)
    refresh = awaited(Sandbox.refresh)
    update = awaited(Sandbox.update)
    sleep = awaited(Sandbox.sleep)
    exec = awaited(Sandbox.exec)
    stream = iterated(Sandbox.stream)
    spawn = converted(Sandbox.spawn, AsyncProcess)
    processes = awaited(Sandbox.processes)
    run_code = awaited(Sandbox.run_code)
    end_session = awaited(Sandbox.end_session)
    read_file = awaited(Sandbox.read_file)
    stream_file = iterated(Sandbox.stream_file)
    write_file = awaited(Sandbox.write_file)
    stat = awaited(Sandbox.stat)
    list_files = awaited(Sandbox.list_files)
    make_folder = awaited(Sandbox.make_folder)
    move = awaited(Sandbox.move)
    remove = awaited(Sandbox.remove)
    git_clone = awaited(Sandbox.git_clone)
    git_status = awaited(Sandbox.git_status)
    set_secrets = awaited(Sandbox.set_secrets)
    snapshot = awaited(Sandbox.snapshot)
    rollback = awaited(Sandbox.rollback)
    fork = converted(Sandbox.fork, for_asyncio)
    attach_disk = awaited(Sandbox.attach_disk)
    preview = awaited(Sandbox.preview)


class AsyncClient:
    """It takes what `Client` does."""

    def __init__(self, host: str | None = None, token: str | None = None, *, timeout: float | None = None) -> None:
        self._plain = Client(host, token, timeout=timeout)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    close = awaited(Client.close)
    create = converted(Client.create, AsyncSandbox)
    sandbox = converted(Client.sandbox, AsyncSandbox)
    sandboxes = converted(Client.sandboxes, for_asyncio)
    snapshots = awaited(Client.snapshots)
    delete_snapshot = awaited(Client.delete_snapshot)
    create_disk = awaited(Client.create_disk)
    create_template = awaited(Client.create_template)
    templates = awaited(Client.templates)
    delete_template = awaited(Client.delete_template)
    set_pool = awaited(Client.set_pool)
    pools = awaited(Client.pools)
    delete_pool = awaited(Client.delete_pool)
