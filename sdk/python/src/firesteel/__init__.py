"""Sandboxes that are microVMs."""

from typing import TYPE_CHECKING

from .client import Client
from .errors import (
    CapacityError,
    FiresteelError,
    NotFoundError,
    ProcessExitError,
    TemplateNotFoundError,
    TimedOutError,
    UnreachableError,
)
from .processes import Chunk, Process, Result
from .sandbox import Sandbox

if TYPE_CHECKING:
    from .asynchronous import AsyncClient, AsyncProcess, AsyncSandbox

__all__ = [
    "AsyncClient",
    "AsyncProcess",
    "AsyncSandbox",
    "CapacityError",
    "Chunk",
    "Client",
    "FiresteelError",
    "NotFoundError",
    "Process",
    "ProcessExitError",
    "Result",
    "Sandbox",
    "TemplateNotFoundError",
    "TimedOutError",
    "UnreachableError",
]


def __getattr__(name: str) -> object:
    """Only those who use asyncio wait for its import."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import asynchronous

    return getattr(asynchronous, name)
