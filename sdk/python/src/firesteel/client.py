"""A server, and all that is not one sandbox's."""

import os
import tarfile
import tempfile
from typing import Self, Unpack, cast

from . import wire
from .sandbox import Sandbox
from .transport import Transport, escape


class Client:
    """By default it uses FIRESTEEL_HOST and FIRESTEEL_TOKEN, or else this user's own server.

    `timeout` is the longest silence of the server, in seconds. Threads can share a client.
    """

    def __init__(self, host: str | None = None, token: str | None = None, *, timeout: float | None = None) -> None:
        self._transport = Transport(host, token, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close its idle connections. Its sandboxes run on."""
        self._transport.close()

    def create(self, **wish: Unpack[wire.NewSandbox]) -> Sandbox:
        """Start a sandbox from one of `image`, `dockerfile`, `template` and `snapshot`."""
        return Sandbox(self._transport, self._transport.call("POST", "sandboxes", wish))

    def sandbox(self, id_or_name: str) -> Sandbox:
        return Sandbox(self._transport, self._transport.send("GET", f"sandboxes/{escape(id_or_name)}"))

    def sandboxes(self, label: str | None = None) -> list[Sandbox]:
        """All, or those with a label `KEY` or `KEY=VALUE`."""
        return [Sandbox(self._transport, info) for info in self._transport.items("sandboxes", label=label)]

    def snapshots(self) -> list[wire.Snapshot]:
        return self._transport.items("snapshots")

    def delete_snapshot(self, name: str) -> None:
        self._transport.send("DELETE", f"snapshots/{escape(name)}")

    def create_disk(self, folder: str | os.PathLike[str]) -> str:
        """Make a code disk of a local folder, and give its id."""
        with tempfile.TemporaryFile() as file:
            with tarfile.open(fileobj=file, mode="w") as tar:
                tar.add(os.path.join(folder, "."), ".")
            file.seek(0)
            return cast(str, self._transport.send("POST", "disks", None, file)["id"])

    def create_template(self, name: str, definition: wire.Definition | None = None) -> wire.Template:
        """If one with the same inputs is there, nothing is built. Without a definition, it is a ready-made one."""
        return cast(wire.Template, self._transport.call("PUT", f"templates/{escape(name)}", definition or {}))

    def templates(self) -> list[wire.Template]:
        return self._transport.items("templates")

    def delete_template(self, name: str) -> None:
        self._transport.send("DELETE", f"templates/{escape(name)}")

    def set_pool(self, template: str, size: int) -> wire.PoolStatus:
        """Keep so many VMs of a template waiting."""
        return cast(wire.PoolStatus, self._transport.call("PUT", f"pools/{escape(template)}", {"size": size}))

    def pools(self) -> list[wire.PoolStatus]:
        return self._transport.items("pools")

    def delete_pool(self, template: str) -> None:
        self._transport.send("DELETE", f"pools/{escape(template)}")
