"""The errors that end a run on purpose."""

import sys
import traceback
from types import TracebackType

from grpo.runtime.secrets import redact


class _Redacted(Exception):
    """An error whose message shows no key, though it may quote a setting, a library or a server."""

    def __str__(self) -> str:
        return redact(super().__str__())


class UserError(_Redacted, ValueError):
    """A mistake in the user's input. A command prints the message alone and exits with 2."""


class RunError(_Redacted, RuntimeError):
    """The run cannot usefully go on. A command prints the message alone and exits with 1."""


class RankFailed(RunError):
    """Another rank's failure, which that rank shows in full."""


class DiskFull(RunError, OSError):
    """A write found no room: the disk or a quota is full, or a file is at its size limit."""


def brief(error: BaseException) -> str:
    """A library's error as one line, to quote inside ours."""
    return f"{type(error).__name__}: {' '.join(redact(str(error)).split())[:400]}"


def print_uncaught(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """A `sys.excepthook` that hides keys, which the error of a user's environment or of a library may quote."""
    print(redact("".join(traceback.format_exception(kind, error, trace))), end="", file=sys.stderr)
