"""The error by which any part of the planning says that vLLM cannot serve a run."""


class Unsuited(Exception):
    """vLLM cannot serve this run. The message says why."""


def refuse(obstacle: str | None) -> None:
    """Raises `Unsuited` if there is an obstacle."""
    if obstacle:
        raise Unsuited(obstacle)
