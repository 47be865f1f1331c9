"""Turns what transformers raises while it loads a model into errors that a user can act on."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from grpo.runtime.errors import UserError, brief


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Turns a failure to load `what` into a `UserError`."""
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        check_trust(what, error)
        raise UserError(f"Cannot load {what}. {brief(error)}") from None


@contextmanager
def without_load_report() -> Iterator[None]:
    """Hides transformers' table of missing weights, for a caller that supplies some and checks the rest itself."""

    def is_shown(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        return "LOAD REPORT" not in message or "MISMATCH" in message  # the error for a mismatch points to the table

    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


def check_trust(name: str, error: Exception) -> None:
    """Names our setting, where transformers has refused to run the code that a model comes with."""
    if "trust_remote_code" in str(error):
        raise UserError(
            f"{name} comes with Python code of its own, which must run to load it. If you trust that code, set "
            "loading.trust_remote_code to true (for `grpo eval` and `grpo export`: --trust_remote_code true)."
        ) from None


def check_not_run_or_checkpoint(name: str) -> None:
    """Refuses the folders of a run that transformers cannot load, and names the one that it can."""
    folder = Path(name)
    if (folder / "config.json").exists() or (folder / "adapter_config.json").exists():
        return
    is_run = (folder / "run.json").exists()
    if is_run and (folder / "final").is_dir():
        raise UserError(f"{name} is a run's folder. Its model is {folder / 'final'}.")
    if is_run or (folder / "state.json").exists():
        raise UserError(
            f"{name} holds a run's state. Make a model of it: `grpo export --model {name} --output_dir NEW`."
        )
