"""`grpo export`."""

from collections.abc import Sequence

from grpo.cli.flags import parse_flags
from grpo.cli.libraries import load_libraries
from grpo.models.config import ExportConfig
from grpo.runtime.config import merge, read_yaml, validate


def export(argv: Sequence[str]) -> None:
    file, flags = parse_flags(ExportConfig, "grpo export", argv)
    config = validate(ExportConfig, merge(read_yaml(file) if file else {}, flags))
    load_libraries()

    from grpo.models.standalone import export_checkpoint

    export_checkpoint(config)
