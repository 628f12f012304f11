"""Requests, on connections that are used again."""

import contextlib
import http.client
import json
import os
import select
import socket
import ssl
import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote, urlencode, urlsplit

from .errors import FiresteelError, TimedOutError, UnreachableError, refusal

#: The server closes a connection that has been idle for 10 seconds.
IDLE_SECONDS = 5
CONNECT_SECONDS = 10
PAUSES = (0.2, 1.0)
BLOCK = 256 << 10

Body = bytes | IO[bytes]
Query = Mapping[str, str | int | bool | None]


class Caller:
    """Lets one thread break off the requests of another."""

    def __init__(self) -> None:
        self.socket: socket.socket | None = None
        self.has_left = False

    def leave(self) -> None:
        self.has_left = True
        with contextlib.suppress(OSError):
            if self.socket:
                socket.socket.shutdown(self.socket, socket.SHUT_RDWR)


CALLER: ContextVar[Caller | None] = ContextVar("caller", default=None)


def usual_host() -> str:
    data = Path(os.environ.get("XDG_DATA_HOME", ""))
    data = data if data.is_absolute() else Path.home() / ".local/share"
    home = Path(os.environ.get("FIRESTEEL_HOME") or data / "firesteel")
    return os.environ.get("FIRESTEEL_HOST") or f"unix://{home.absolute()}/server.sock"


def escape(name: str) -> str:
    return quote(name, safe="")


class Transport:
    def __init__(self, host: str | None, token: str | None, timeout: float | None) -> None:
        self.host, self.timeout = host or usual_host(), timeout
        self.url = urlsplit(self.host)
        if self.url.scheme not in ("http", "https", "unix"):
            raise FiresteelError(f"{self.host!r} does not start with https://, http:// or unix://")
        self.prefix = "/v1/" if self.url.scheme == "unix" else self.url.path.rstrip("/") + "/v1/"
        token = token or os.environ.get("FIRESTEEL_TOKEN")
        self.headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
        self.idle: deque[tuple[http.client.HTTPConnection, float]] = deque()

    @cached_property
    def tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    def connect(self) -> http.client.HTTPConnection:
        with contextlib.suppress(IndexError):
            while True:
                connection, since = self.idle.pop()
                # One with something to read has been closed by the server.
                (watch := select.poll()).register(connection.sock, select.POLLIN)
                if time.monotonic() - since < IDLE_SECONDS and not watch.poll(0):
                    return connection
                connection.close()
        address = self.url.netloc or "localhost"
        if self.url.scheme == "https":
            connection = http.client.HTTPSConnection(address, context=self.tls)
        else:
            connection = http.client.HTTPConnection(address)
        connection.timeout, connection.blocksize = CONNECT_SECONDS, BLOCK
        if self.url.scheme == "unix":
            with socket.socket(socket.AF_UNIX) as own:
                own.connect(self.host.removeprefix("unix://"))
                connection.sock = socket.socket(fileno=own.detach())
        else:
            connection.connect()
        connection.sock.settimeout(self.timeout)
        return connection

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self.idle.pop()[0].close()

    @contextlib.contextmanager
    def attempt(self, method: str, target: str, body: Body | None) -> Iterator[http.client.HTTPResponse]:
        caller, connection = CALLER.get() or Caller(), None
        try:
            connection = self.connect()
            caller.socket = connection.sock
            if caller.has_left:
                raise FiresteelError("the call was cancelled")
            # The server may have refused the body before its end, and said why.
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                connection.request(method, target, body, self.headers)
            response = connection.getresponse()
            yield response
            caller.socket = None
            if response.isclosed() and response.status < 400 and connection.sock and not caller.has_left:
                self.idle.append((connection, time.monotonic()))
                connection = None
        except FiresteelError:
            raise
        except TimeoutError as error:
            if connection:
                raise TimedOutError(f"{self.host} has not answered in time") from error
            raise UnreachableError(f"cannot reach {self.host}: {error}") from error
        except (OSError, http.client.HTTPException) as error:
            raise UnreachableError(f"cannot reach {self.host}: {error}") from error
        finally:
            if connection:
                connection.close()

    @contextlib.contextmanager
    def request(
        self, method: str, path: str, query: Query | None = None, body: Body | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        """It tries again only a GET, or what the server has turned away for now."""
        pairs = {
            key: str(it).lower() if isinstance(it, bool) else it for key, it in (query or {}).items() if it is not None
        }
        target = f"{self.prefix}{path}?{urlencode(pairs)}" if pairs else self.prefix + path
        for pause in (*PAUSES, None) if body is None or isinstance(body, bytes) else (None,):
            has_begun = False
            try:
                with self.attempt(method, target, body) as response:
                    if has_begun := response.status < 300:
                        yield response
                        return
                    text = response.read()
            except UnreachableError:
                if has_begun or method != "GET" or pause is None:
                    raise
            else:
                if response.getheader("content-type") != "application/json":
                    raise FiresteelError(f"{self.host} has answered {response.status} {response.reason}")
                if not (info := json.loads(text))["retryable"] or pause is None:
                    raise refusal(info)
            time.sleep(pause)

    def send(self, method: str, path: str, query: Query | None = None, body: Body | None = None) -> Any:
        with self.request(method, path, query, body) as response:
            text = response.read()
        return json.loads(text) if text else None

    def call(self, method: str, path: str, wish: object) -> Any:
        return self.send(method, path, None, json.dumps(wish).encode())

    def items(self, path: str, /, **query: str | None) -> list[Any]:
        items: list[Any] = []
        while True:
            page = self.send("GET", path, {**query, "limit": 1000})
            items += page["items"]
            if not page["next"]:
                return items
            query["after"] = page["next"]

    def events(
        self, method: str, path: str, query: Query | None = None, wish: object = None
    ) -> Generator[tuple[str | None, Any], None, None]:
        """Each server-sent event, with its id."""
        fields: dict[bytes, bytes] = {}
        with self.request(method, path, query, json.dumps(wish).encode() if wish else None) as response:
            for line in response:
                name, _, value = line.rstrip(b"\n").partition(b": ")
                fields[name] = value
                if line == b"\n":
                    if b"data" in fields:
                        yield fields.get(b"id", b"").decode() or None, json.loads(fields[b"data"])
                    fields.clear()
