"""The versions that a run's folder records."""

from importlib.metadata import version

VERSION = "0.1.0"  # here and not in the package's metadata, so that a checkout runs without being installed


def versions(*libraries: str) -> dict[str, str]:
    return {"grpo": VERSION} | {name: version(name) for name in libraries}
