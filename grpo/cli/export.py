"""`grpo export`: turns a checkpoint into a Hugging Face model."""

from collections.abc import Sequence

from grpo.cli.flags import parse_flags, settings_in
from grpo.cli.libraries import load_libraries
from grpo.models.config import ExportConfig
from grpo.runtime.config import merge, validate


def export(argv: Sequence[str]) -> None:
    file, flags = parse_flags(ExportConfig, "grpo export", argv)
    config = validate(ExportConfig, merge(settings_in(file), flags))
    load_libraries()

    from grpo.models.standalone import export_checkpoint

    export_checkpoint(config)
