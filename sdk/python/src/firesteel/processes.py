"""Commands, and what comes of them."""

from base64 import b64decode
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypedDict

from .errors import FiresteelError, ProcessExitError, TimedOutError, UnreachableError
from .transport import Transport
from .wire import Exit, ProcessEvent

#: A script for `sh -c`, or a program and its arguments.
Command = str | Sequence[str]


class Options(TypedDict, total=False):
    env: dict[str, str]
    workdir: str
    user: str
    #: It is then killed, with all that it has started.
    timeout_seconds: float
    #: Written to it at its start.
    stdin: str


class Chunk(NamedTuple):
    stream: Literal["stdout", "stderr"]
    data: bytes


@dataclass(frozen=True)
class Result:
    #: Its status, or 128 plus the number of the signal that has ended it.
    code: int
    stdout: str
    stderr: str
    #: Whether some of the output is missing.
    truncated: bool
    out_of_memory: bool


def wish(command: Command, options: Options) -> dict[str, object]:
    return {"command": ["sh", "-c", command] if isinstance(command, str) else list(command), **options}


def conclude(end: Exit, stdout: str, stderr: str, truncated: bool, check: bool) -> Result:
    result = Result(end["code"], stdout, stderr, truncated, end["out_of_memory"])
    if end["timed_out"]:
        raise TimedOutError("the command has been killed at its timeout", result)
    if check and result.code:
        raise ProcessExitError(result)
    return result


class Progress:
    """How far the events of a process have been read."""

    def __init__(self) -> None:
        self.offset: str | None = None
        self.has_gap = False
        self.exit: Exit | None = None

    def follow(self, events: Iterable[tuple[str | None, ProcessEvent]]) -> Generator[Chunk, None, Exit]:
        for offset, event in events:
            self.offset = offset or self.offset
            match event["type"]:
                case "stdout" | "stderr" as stream:
                    yield Chunk(stream, b64decode(event["data"]))
                case "gap":
                    self.has_gap = True
                case "exit":
                    self.exit = event["exit"]
                case "error":
                    raise FiresteelError(event["message"])
        if not self.exit:
            raise UnreachableError("the connection was lost before the command had ended")
        return self.exit


class Process:
    """A command in the background. The server keeps the last 1 MiB of its output."""

    def __init__(self, transport: Transport, sandbox: str, id: str) -> None:
        self.id = id
        self._transport, self._path = transport, f"{sandbox}/processes/{id}"
        self._progress = Progress()

    def output(self) -> Generator[Chunk, None, None]:
        """What it writes until it ends, from where the last such call stopped."""
        events = self._transport.events("GET", f"{self._path}/output", {"after": self._progress.offset})
        try:
            yield from self._progress.follow(events)
        finally:
            events.close()

    def wait(self, *, check: bool = True) -> Result:
        """The result has the output that `output` has not given."""
        streams = {"stdout": bytearray(), "stderr": bytearray()}
        for stream, data in self.output():
            streams[stream] += data
        stdout, stderr = (it.decode(errors="replace") for it in streams.values())
        assert self._progress.exit
        return conclude(self._progress.exit, stdout, stderr, self._progress.has_gap, check)

    def write(self, data: str | bytes, *, close: bool = False) -> None:
        """Write to its stdin or its terminal."""
        body = data.encode() if isinstance(data, str) else data
        self._transport.send("POST", f"{self._path}/stdin", {"close": close}, body)

    def signal(self, name: str) -> None:
        """Send it a signal such as `TERM`."""
        self._transport.call("POST", f"{self._path}/signal", {"signal": name})

    def resize(self, rows: int, columns: int) -> None:
        self._transport.call("POST", f"{self._path}/resize", {"rows": rows, "columns": columns})

    def kill(self) -> None:
        """End it and all that it has started, and forget its output."""
        self._transport.send("DELETE", self._path)
