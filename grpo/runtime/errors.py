"""The errors that end a run on purpose."""


class UserError(ValueError):
    """A mistake in the user's input. A command prints the message alone and exits with 2."""


class RunError(RuntimeError):
    """The run cannot usefully go on. A command prints the message alone and exits with 1."""


class RankFailed(RunError):
    """Another rank's failure, which that rank shows in full."""


class DiskFull(RunError, OSError):
    """A write found no room: the disk or a quota is full, or a file is at its size limit."""


def brief(error: BaseException) -> str:
    """A library's error as one line, to quote inside ours."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
