"""One VM."""

import contextlib
from collections.abc import Generator
from typing import Self, Unpack, cast

from . import wire
from .errors import NotFoundError, TimedOutError
from .processes import Chunk, Command, Options, Process, Progress, Result, conclude, wish
from .transport import BLOCK, Body, Transport, escape


class Sandbox:
    """At the end of a `with` block, it is deleted."""

    def __init__(self, transport: Transport, info: wire.SandboxInfo) -> None:
        self.id = info["id"]
        #: As of its creation, or of the last `refresh`, `update` or `rollback`.
        self.info = info
        self._transport, self._path = transport, f"sandboxes/{self.id}"

    def __repr__(self) -> str:
        return f"Sandbox({self.id!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(NotFoundError):
            self.delete()

    def delete(self) -> None:
        self._transport.send("DELETE", self._path)

    def refresh(self) -> wire.SandboxInfo:
        self.info = cast(wire.SandboxInfo, self._transport.send("GET", self._path))
        return self.info

    def update(self, **change: Unpack[wire.Change]) -> None:
        """Resize it, or change its policy, code disks, labels, variables or lifetime."""
        self.info = self._transport.call("PATCH", self._path, change)

    def sleep(self) -> None:
        """Save it to the disk and free its memory. Its next use wakes it."""
        self.info = self._transport.send("POST", f"{self._path}/sleep")

    def exec(self, command: Command, *, check: bool = True, **options: Unpack[Options]) -> Result:
        """Run a command and wait for it. With `check`, a code other than 0 raises ProcessExitError."""
        it: wire.ExecResult = self._transport.call("POST", f"{self._path}/exec", wish(command, options))
        return conclude(it["exit"], it["stdout"], it["stderr"], it["truncated"], check)

    def stream(
        self, command: Command, *, check: bool = True, **options: Unpack[Options]
    ) -> Generator[Chunk, None, None]:
        """Run a command and give its output as it comes. Closing the generator kills it."""
        events = self._transport.events("POST", f"{self._path}/exec/stream", None, wish(command, options))
        with contextlib.closing(events):
            conclude((yield from Progress().follow(events)), "", "", False, check)

    def spawn(
        self,
        command: Command,
        *,
        interactive: bool = False,
        terminal: wire.Window | None = None,
        **options: Unpack[Options],
    ) -> Process:
        """Start a command in the background. It can be written to if it is `interactive` or has a `terminal`."""
        whole = {**wish(command, options), "interactive": interactive, "terminal": terminal}
        return self.process(self._transport.call("POST", f"{self._path}/processes", whole)["id"])

    def process(self, id: str) -> Process:
        """Join a command that `spawn` has started."""
        return Process(self._transport, self._path, escape(id))

    def processes(self) -> list[wire.ProcessInfo]:
        return self._transport.items(f"{self._path}/processes")

    def run_code(
        self,
        code: str,
        language: wire.Language = "python",
        *,
        session: str | None = None,
        env: dict[str, str] | None = None,
        timeout_seconds: float | None = None,
    ) -> wire.Execution:
        """Run code in a session that keeps its variables. What the code raises is the result's `error`."""
        whole = wire.Code(code=code, language=language, session=session, env=env or {}, timeout_seconds=timeout_seconds)
        execution: wire.Execution = self._transport.call("POST", f"{self._path}/code", whole)
        if execution["timed_out"]:
            raise TimedOutError("the code has been interrupted at its timeout")
        return execution

    def end_session(self, language: wire.Language = "python", session: str = "default") -> None:
        self._transport.send("DELETE", f"{self._path}/sessions/{language}-{escape(session)}")

    def read_file(self, path: str) -> bytes:
        with self._transport.request("GET", f"{self._path}/files", {"path": path}) as response:
            return response.read()

    def stream_file(self, path: str) -> Generator[bytes, None, None]:
        """Read a file a piece at a time."""
        with self._transport.request("GET", f"{self._path}/files", {"path": path}) as response:
            yield from iter(lambda: response.read(BLOCK), b"")

    def write_file(self, path: str, content: str | Body, *, mode: int | None = None) -> wire.FileInfo:
        """Write text, bytes or an open file, and make its folders. It appears only once it is whole."""
        query = {"path": path, "mode": None if mode is None else f"{mode:o}"}
        body = content.encode() if isinstance(content, str) else content
        return cast(wire.FileInfo, self._transport.send("PUT", f"{self._path}/files", query, body))

    def stat(self, path: str) -> wire.FileInfo:
        return cast(wire.FileInfo, self._transport.send("GET", f"{self._path}/files/stat", {"path": path}))

    def list_files(self, path: str) -> list[wire.FileInfo]:
        return self._transport.items(f"{self._path}/files/list", path=path)

    def make_folder(self, path: str) -> None:
        self._transport.call("POST", f"{self._path}/files/mkdir", {"path": path})

    def move(self, source: str, target: str, *, replace: bool = False) -> None:
        self._transport.call("POST", f"{self._path}/files/move", {"from": source, "to": target, "replace": replace})

    def remove(self, path: str, *, recursive: bool = False) -> None:
        self._transport.send("DELETE", f"{self._path}/files", {"path": path, "recursive": recursive})

    def git_clone(self, **clone: Unpack[wire.GitClone]) -> wire.GitStatus:
        return cast(wire.GitStatus, self._transport.call("POST", f"{self._path}/git/clone", clone))

    def git_status(self, path: str) -> wire.GitStatus:
        return cast(wire.GitStatus, self._transport.send("GET", f"{self._path}/git/status", {"path": path}))

    def set_secrets(self, changes: wire.SecretChanges) -> list[str]:
        """Set secrets for later processes, or remove those that are None. Gives the names of all."""
        return cast(list[str], self._transport.call("PATCH", f"{self._path}/secrets", changes)["names"])

    def snapshot(self, name: str | None = None) -> wire.Snapshot:
        """Save its memory and its disk. It carries on."""
        return cast(wire.Snapshot, self._transport.call("POST", f"{self._path}/snapshots", {"name": name}))

    def rollback(self, snapshot: str) -> str:
        """Gives the name of a new snapshot, of what the rollback has replaced."""
        answer: wire.RolledBack = self._transport.call("POST", f"{self._path}/rollback", {"snapshot": snapshot})
        self.info = answer["sandbox"]
        return answer["undo"]

    def fork(self, **forking: Unpack[wire.Forking]) -> list["Sandbox"]:
        """Start running copies of it: all of them, or none."""
        forks: wire.Forks = self._transport.call("POST", f"{self._path}/fork", forking)
        return [Sandbox(self._transport, info) for info in forks["sandboxes"]]

    def attach_disk(self, disk: str, path: str, *, writable: bool = False) -> None:
        """Mount a code disk, in place of any that is at `path`."""
        self.update(code_disks=[{"disk": disk, "path": path, "writable": writable}])

    def preview(self, port: int, *, seconds: int | None = None) -> wire.Preview:
        """Make a URL by which anyone who has it reaches a port."""
        return cast(
            wire.Preview, self._transport.call("POST", f"{self._path}/previews", {"port": port, "seconds": seconds})
        )
