"""What can go wrong."""

from typing import TYPE_CHECKING

from .wire import ErrorInfo

if TYPE_CHECKING:
    from .processes import Result


class FiresteelError(Exception):
    """Any failure. `code` is the API's, if the server has refused the call."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class NotFoundError(FiresteelError):
    """There is no such sandbox, file, process or snapshot."""


class TemplateNotFoundError(NotFoundError):
    """There is no such template."""


class CapacityError(FiresteelError):
    """The token's quota is used up, or the host has no room."""


class UnreachableError(FiresteelError):
    """The server cannot be reached, or the connection has been lost."""


class TimedOutError(FiresteelError, TimeoutError):
    """A command, a piece of code or a request has run out of time."""

    def __init__(self, message: str, result: "Result | None" = None) -> None:
        super().__init__(message)
        #: For a command, what it had written.
        self.result = result


class ProcessExitError(FiresteelError):
    """A command has ended with a code other than 0."""

    def __init__(self, result: "Result") -> None:
        said = result.stderr.strip()[-1000:]
        super().__init__(f"the command has ended with code {result.code}: {said}".rstrip(": "))
        self.result = result


KINDS: dict[str, type[FiresteelError]] = {
    "not_found": NotFoundError,
    "template_not_found": TemplateNotFoundError,
    "quota_exceeded": CapacityError,
    "no_capacity": CapacityError,
    "too_many_requests": CapacityError,
}


def refusal(info: ErrorInfo) -> FiresteelError:
    return KINDS.get(info["code"], FiresteelError)(info["message"], info["code"])
