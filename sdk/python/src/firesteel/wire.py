"""Code generated from the OpenAPI document by `make docs`. DO NOT EDIT."""

from typing import Any, Literal, NotRequired, TypedDict

#: Each step has a number, and several may run at once.
BuildEvent = TypedDict("BuildEvent", {
    "error": NotRequired["ErrorInfo"],
    "image": NotRequired["Image"],
    "step": NotRequired["int"],
    "text": NotRequired["str"],
    "title": NotRequired["str"],
    "type": "Literal['begun', 'output', 'cached', 'done', 'failed', 'warning', 'built', 'error']",
})

BuildRequest = TypedDict("BuildRequest", {
    "args": NotRequired["dict[str, str]"],
    #: The id of an upload.
    "context": NotRequired["str | None"],
    #: Its text. By default it is the context's.
    "dockerfile": NotRequired["str | None"],
    #: Its path in the context, in place of that.
    "file": NotRequired["str | None"],
    #: `URL[#REF[:FOLDER]]`, in place of that.
    "git": NotRequired["str | None"],
    "labels": NotRequired["dict[str, str]"],
    "no_cache": NotRequired["bool"],
    #: No RUN has a network.
    "offline": NotRequired["bool"],
    "pull": NotRequired["bool"],
    #: For `RUN --mount=type=secret`. `GIT_AUTH_TOKEN` is for the clone too.
    "secrets": NotRequired["dict[str, str]"],
    "tags": NotRequired["list[str]"],
    "target": NotRequired["str | None"],
})

#: What it does not name stays.
Change = TypedDict("Change", {
    #: Each is attached, or takes the place of the one at its path.
    "code_disks": NotRequired["list[DiskMount]"],
    "cpus": NotRequired["int | None"],
    #: The paths of code disks.
    "detach": NotRequired["list[str]"],
    "env": NotRequired["dict[str, str]"],
    #: Laid over those that it has, like `env`.
    "labels": NotRequired["dict[str, str]"],
    "lifetime": NotRequired["Lifetime | None"],
    "memory_mib": NotRequired["int | None"],
    "network": NotRequired["Network | None"],
})

Chmod = TypedDict("Chmod", {
    #: In octal.
    "mode": "str",
    "path": "str",
})

Code = TypedDict("Code", {
    "code": "str",
    #: For this code alone.
    "env": NotRequired["dict[str, str]"],
    "language": NotRequired["Language"],
    #: Each name has variables of its own. By default it is `default`.
    "session": NotRequired["str | None"],
    #: It is then interrupted. If it has not stopped 5 seconds later, its session is ended.
    "timeout_seconds": NotRequired["float | None"],
})

CodeError = TypedDict("CodeError", {
    "name": "str",
    "traceback": "str",
    "value": "str",
})

#: A value, in each form that it has. Images are in Base64.
CodeResult = TypedDict("CodeResult", {
    "html": "str | None",
    #: Whether it is that of the last expression, and not one that was displayed.
    "is_main_result": "bool",
    "jpeg": "str | None",
    #: For a list, a dictionary or a plain object.
    "json": "Any",
    "latex": "str | None",
    "markdown": "str | None",
    "png": "str | None",
    "svg": "str | None",
    "text": "str",
})

CodeSession = TypedDict("CodeSession", {
    #: Its language, a hyphen and its name.
    "id": "str",
    "language": "Language",
    "workdir": "str",
})

#: Without an `image` or a `dockerfile`, the rest is laid over a ready-made definition.
Definition = TypedDict("Definition", {
    "cpus": NotRequired["int | None"],
    #: Its text. It has no files to copy.
    "dockerfile": NotRequired["str | None"],
    "env": NotRequired["dict[str, str]"],
    #: A ready-made definition, such as `python` or `node`. By default it is the template's own name.
    "from": NotRequired["str | None"],
    "image": NotRequired["str | None"],
    "memory_mib": NotRequired["int | None"],
    #: A shell command, tried until it succeeds.
    "ready": NotRequired["str | None"],
    #: How long `ready` may take to succeed. By default 120.
    "ready_seconds": NotRequired["int | None"],
    #: Shell commands, run in order as the image's user. Only their files are kept.
    "setup": NotRequired["list[str]"],
    #: A shell command, which is then running in every sandbox.
    "start": NotRequired["str | None"],
    #: For `start`, `ready` and all later processes.
    "user": NotRequired["str | None"],
    "workdir": NotRequired["str | None"],
})

DiskMount = TypedDict("DiskMount", {
    #: As `POST /v1/disks` has given it.
    "disk": "str",
    "path": "str",
    "writable": NotRequired["bool"],
})

ErrorInfo = TypedDict("ErrorInfo", {
    "code": "ErrorCode",
    "message": "str",
    #: Whether the same request may succeed if it is sent again soon.
    "retryable": "bool",
})

ErrorCode = Literal["invalid_request", "unauthorized", "expired", "forbidden", "quota_exceeded", "not_found", "template_not_found", "method_not_allowed", "too_slow", "name_taken", "wrong_state", "key_reused", "too_large", "command_not_found", "command_not_executable", "failed", "too_many_requests", "internal", "bad_gateway", "no_capacity", "unreachable"]

Event = TypedDict("Event", {
    #: Its time, in microseconds since the Unix epoch. Each is above the one before.
    "id": "int",
    "name": "str | None",
    "sandbox": "str | None",
    #: A status, `removed`, `expired`, or `moved` to another server. After `gap`, some events are missing.
    "type": "str",
})

Exec = TypedDict("Exec", {
    #: The program and its arguments. No shell is added.
    "command": "list[str]",
    "encoding": NotRequired["Any"],
    "env": NotRequired["dict[str, str]"],
    #: Whether its stdin stays open for more. That of a terminal always does.
    "interactive": NotRequired["bool"],
    #: Written to it at its start.
    "stdin": NotRequired["str | None"],
    "terminal": NotRequired["Window | None"],
    #: It is then killed, with all that it has started.
    "timeout_seconds": NotRequired["float | None"],
    "user": NotRequired["str | None"],
    "workdir": NotRequired["str | None"],
})

ExecResult = TypedDict("ExecResult", {
    "exit": "Exit",
    "stderr": "str",
    "stdout": "str",
    #: Whether either had more than its first 8 MiB.
    "truncated": "bool",
})

Execution = TypedDict("Execution", {
    "error": "CodeError | None",
    #: What it has displayed, and then the value of its last expression.
    "results": "list[CodeResult]",
    "stderr": "str",
    "stdout": "str",
    "timed_out": "bool",
    #: Whether a stream had more than 8 MiB, or the results more than 32 MiB.
    "truncated": "bool",
})

Exit = TypedDict("Exit", {
    #: Its status, or 128 plus the number of the signal that has ended it.
    "code": "int",
    "out_of_memory": "bool",
    "seconds": "float | None",
    "timed_out": "bool",
})

#: After `overflow`, some changes are missing.
FileChange = TypedDict("FileChange", {
    "path": NotRequired["str"],
    "type": "Literal['created', 'written', 'removed', 'attributes', 'overflow']",
})

FileInfo = TypedDict("FileInfo", {
    "gid": "int",
    #: In octal.
    "mode": "str",
    #: In seconds since the Unix epoch.
    "modified": "int",
    "name": "str",
    "size": "int",
    #: That of a link.
    "target": "str | None",
    #: `file`, `folder`, `link` or `other`.
    "type": "str",
    "uid": "int",
})

Forking = TypedDict("Forking", {
    #: By default 1.
    "count": NotRequired["int | None"],
    "labels": NotRequired["dict[str, str]"],
    "lifetime": NotRequired["Lifetime"],
    #: Several copies get `-1`, `-2` and so on after it.
    "name": NotRequired["str | None"],
})

Forks = TypedDict("Forks", {
    "sandboxes": "list[SandboxInfo]",
})

GitClone = TypedDict("GitClone", {
    #: A branch or a tag.
    "branch": NotRequired["str | None"],
    #: By default all of the history.
    "depth": NotRequired["int | None"],
    #: For HTTP. It is sent to this URL alone, and is not stored.
    "password": NotRequired["str | None"],
    "path": "str",
    "url": "str",
    #: By default `x-access-token`.
    "username": NotRequired["str | None"],
})

GitFile = TypedDict("GitFile", {
    "path": "str",
    "renamed_from": "str | None",
    #: Git's two letters, for the index and the work tree. `.` is unchanged, and `??` is untracked.
    "status": "str",
})

GitStatus = TypedDict("GitStatus", {
    "ahead": "int",
    "behind": "int",
    #: It is null where HEAD is detached.
    "branch": "str | None",
    #: It is null before the first commit.
    "commit": "str | None",
    "files": "list[GitFile]",
    "upstream": "str | None",
})

Growth = TypedDict("Growth", {
    "size_mib": "int",
})

Health = TypedDict("Health", {
    "version": "str",
})

Image = TypedDict("Image", {
    #: As the image states it.
    "created": "str | None",
    "id": "str",
    "names": "list[str]",
    #: How it asks to be run, with the keys of OCI's `config`.
    "settings": "dict[str, Any]",
    #: In bytes.
    "size": "int",
})

Language = Literal["python", "javascript"]

#: In each, zero is never.
Lifetime = TypedDict("Lifetime", {
    #: So long after its last use, it sleeps until the next.
    "idle_seconds": NotRequired["int"],
    #: So long from now, it is removed even if it is in use.
    "remove_in_seconds": NotRequired["int"],
    #: So long from now it is put to sleep, once, even if it is in use.
    "sleep_in_seconds": NotRequired["int"],
    #: So long after its last use, it is removed with its disk.
    "ttl_seconds": NotRequired["int"],
})

Loaded = TypedDict("Loaded", {
    "images": "list[Image]",
})

Migration = TypedDict("Migration", {
    #: The URL of one of this server's peers.
    "to": "str",
    #: A token for that server, with the scope `manage`.
    "token": "str",
})

Move = TypedDict("Move", {
    "from": "str",
    #: Whether what is at `to` may be replaced.
    "replace": NotRequired["bool"],
    "to": "str",
})

Moved = TypedDict("Moved", {
    #: How many bytes of RAM and disks were sent.
    "sent": "int",
})

#: A whole egress policy. With no allowances of its own, it has all that the token does.
Network = TypedDict("Network", {
    "allow_only": NotRequired["list[str]"],
    "allow_private": NotRequired["list[str]"],
    "deny": NotRequired["list[str]"],
    #: It reaches nothing, and looks up no name.
    "offline": NotRequired["bool"],
})

NewFolder = TypedDict("NewFolder", {
    "path": "str",
})

NewPreview = TypedDict("NewPreview", {
    "port": "int",
    #: By default an hour.
    "seconds": NotRequired["int | None"],
})

#: It has one of `image`, `dockerfile`, `template` and `snapshot`.
NewSandbox = TypedDict("NewSandbox", {
    "code_disks": NotRequired["list[DiskMount]"],
    #: The sandbox stops when this ends. By default it idles, and does not run the image's own command.
    "command": NotRequired["list[str] | None"],
    "cpus": NotRequired["int | None"],
    "disk_mib": NotRequired["int | None"],
    #: Its text. It has no files to copy.
    "dockerfile": NotRequired["str | None"],
    "env": NotRequired["dict[str, str]"],
    #: In a cluster, it is saved to the store this often, and wakes from there if its node is lost.
    "failover_seconds": NotRequired["int | None"],
    #: It is pulled if it is missing.
    "image": NotRequired["str | None"],
    "labels": NotRequired["dict[str, str]"],
    "lifetime": NotRequired["Lifetime"],
    "memory_mib": NotRequired["int | None"],
    "name": NotRequired["str | None"],
    "network": NotRequired["Network | None"],
    #: Variables that are in no listing, copy or log.
    "secrets": NotRequired["dict[str, str]"],
    "shares": NotRequired["list[SandboxShare]"],
    "snapshot": NotRequired["str | None"],
    "template": NotRequired["str | None"],
    "user": NotRequired["str | None"],
    "volumes": NotRequired["list[SandboxVolume]"],
    "workdir": NotRequired["str | None"],
})

NewSnapshot = TypedDict("NewSnapshot", {
    #: By default a random one.
    "name": NotRequired["str | None"],
})

NewStack = TypedDict("NewStack", {
    #: The text of a Compose file. It can name no other file, and build nothing.
    "compose": "str",
    "env": NotRequired["dict[str, str]"],
    "profiles": NotRequired["list[str]"],
    #: Answer only once each service is healthy.
    "wait": NotRequired["bool"],
})

NewVolume = TypedDict("NewVolume", {
    #: A volume to clone, in place of a size.
    "from": NotRequired["str | None"],
    "name": "str",
    #: By default 64 GiB. Only what is written takes room.
    "size_mib": NotRequired["int | None"],
})

PoolSize = TypedDict("PoolSize", {
    "size": "int",
})

PoolStatus = TypedDict("PoolStatus", {
    #: Why the last start has failed.
    "error": "str | None",
    #: How many VMs are waiting. Only a server knows.
    "ready": "int | None",
    "size": "int",
    "template": "str",
})

Preview = TypedDict("Preview", {
    "expires": "str",
    #: On any of the server's listeners.
    "path": "str",
    #: It is null if the server has no preview domain.
    "subdomain_url": "str | None",
    #: It is null if the server has no TCP listener.
    "url": "str | None",
})

ProcessInfo = TypedDict("ProcessInfo", {
    "command": "list[str]",
    #: Why the server has lost touch with it.
    "error": "str | None",
    "exit": "Exit | None",
    "id": "str",
    "terminal": "bool",
})

#: The id of an event is the offset at which to carry on.
ProcessEvent = TypedDict("ProcessEvent", {
    "bytes": NotRequired["int"],
    "data": NotRequired["str"],
    "exit": NotRequired["Exit"],
    "message": NotRequired["str"],
    "process": NotRequired["str"],
    "type": "Literal['started', 'stdout', 'stderr', 'gap', 'exit', 'error']",
})

Pull = TypedDict("Pull", {
    #: Ask the registry only if the image is missing.
    "if_missing": NotRequired["bool"],
    "image": "str",
    "password": NotRequired["str | None"],
    #: For this pull alone, like `password`.
    "username": NotRequired["str | None"],
})

Pushed = TypedDict("Pushed", {
    #: How many bytes the store did not have yet.
    "sent": "int",
})

Removed = TypedDict("Removed", {
    #: The image's id, unless it has other names.
    "deleted": "str | None",
    "untagged": "list[str]",
})

Rollback = TypedDict("Rollback", {
    "snapshot": "str",
})

RolledBack = TypedDict("RolledBack", {
    "sandbox": "SandboxInfo",
    #: A new snapshot, of what the rollback has replaced.
    "undo": "str",
})

SandboxInfo = TypedDict("SandboxInfo", {
    "code_disks": "list[DiskMount]",
    "cpus": "int",
    "created": "str",
    "disk_mib": "int",
    #: What has gone wrong with the VM itself.
    "error": "str | None",
    #: If it has stopped.
    "exit_code": "int | None",
    "failover_seconds": "int | None",
    "id": "str",
    "image": "str",
    "labels": "dict[str, str]",
    "lifetime": "Lifetime",
    "memory_mib": "int",
    #: The server that it may have moved to. It does not run here until that is known.
    "moving_to": "str | None",
    "name": "str",
    "network": "Network",
    #: The snapshot or the sandbox that it is a copy of.
    "origin": "str | None",
    #: Why it is paused, if nobody has asked for that.
    "paused_because": "str | None",
    #: `created`, `running`, `paused`, `asleep` or `stopped`. A cluster also lists `unreachable`.
    "status": "str",
    "volumes": "list[SandboxVolume]",
})

SandboxShare = TypedDict("SandboxShare", {
    "path": "str",
    "read_only": NotRequired["bool"],
    #: A path of the server, within a folder that the operator has listed, and with no link in it.
    "source": "str",
})

SandboxVolume = TypedDict("SandboxVolume", {
    #: It is made if it is missing. Without a name, it is the sandbox's own, and goes with it.
    "name": NotRequired["str | None"],
    "path": "str",
    "read_only": NotRequired["bool"],
})

#: One that is null is removed.
SecretChanges = dict[str, str | None]

SecretNames = TypedDict("SecretNames", {
    "names": "list[str]",
})

Signal = TypedDict("Signal", {
    #: A name such as `TERM`, or a number.
    "signal": "str",
})

Snapshot = TypedDict("Snapshot", {
    "created": "str",
    "has_memory": "bool",
    "name": "str",
    #: The name of the one that was saved.
    "sandbox": "str | None",
    #: In bytes.
    "size": "int",
})

Stack = TypedDict("Stack", {
    "members": "list[StackMember]",
    "name": "str",
    #: What in the request has had no effect.
    "warnings": "list[str]",
})

StackFork = TypedDict("StackFork", {
    "name": "str",
})

StackMember = TypedDict("StackMember", {
    "health": "str | None",
    "number": "int",
    #: Its id.
    "sandbox": "str",
    "service": "str",
    "status": "str",
})

StorePull = TypedDict("StorePull", {
    "kind": "Literal['snapshot', 'volume']",
    #: Whether to answer at once, and fetch its pages as sandboxes need them.
    "lazy": NotRequired["bool | None"],
    #: Its name on this server. By default the same.
    "name": NotRequired["str | None"],
    "stored_name": "str",
})

StorePush = TypedDict("StorePush", {
    "kind": "Literal['snapshot', 'volume']",
    "name": "str",
    #: Whether to replace what the store has under that name.
    "replace": NotRequired["bool | None"],
    #: Its name in the store. By default the same.
    "stored_name": NotRequired["str | None"],
})

Tag = TypedDict("Tag", {
    "name": "str",
})

Template = TypedDict("Template", {
    #: In seconds since the Unix epoch.
    "created": "int",
    "definition": "Definition",
    #: Of its image's content and the rest of its definition.
    "hash": "str",
    "name": "str",
    "snapshot": "str",
})

Upload = TypedDict("Upload", {
    "id": "str",
})

Volume = TypedDict("Volume", {
    "created": "str",
    "name": "str",
    #: The names of those that mount it.
    "sandboxes": "list[str]",
    "size_mib": "int",
    #: In bytes, on the host.
    "used": "int",
    "writer": "str | None",
})

Window = TypedDict("Window", {
    "columns": "int",
    "rows": "int",
})
