"""What the commands that train a language model share: reading their settings, and getting ready to run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from grpo.cli.flags import settings_in
from grpo.cli.libraries import load_libraries
from grpo.runtime.config import flatten, merge
from grpo.runtime.detach import detach_from_launcher
from grpo.runtime.processes import is_launched
from grpo.trainer.config import IN_PLACE_OF_STEPS


def flags_over_file(flags: Mapping[str, Any], file: Path | None) -> dict[str, Any]:
    """The settings of both. A flag in steps also wins over what the file states in its place, such as epochs."""
    settings = settings_in(file)
    flag_names = flatten(flags).keys()
    for name, (alternative, cleared) in IN_PLACE_OF_STEPS.items():
        if name in flag_names:
            settings = merge(settings, {alternative: cleared})
    if "optim.warmup_steps" in flag_names:
        settings = merge(settings, {"optim": {"warmup_ratio": None}})
    return merge(settings, flags)


def prepare_process() -> None:
    """Call it once the settings are known to be right, since it is slow."""
    if is_launched():
        detach_from_launcher()
    load_libraries()
