"""`grpo coverage`: checks which types of model train, and on which path."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from grpo.cli.libraries import load_libraries
from grpo.runtime.errors import RunError, UserError


def coverage(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "grpo coverage", description="Checks a tiny model of each type against its own forward pass."
    )
    parser.add_argument(
        "types", nargs="*", metavar="TYPE", help="a model_type, as in config.json; default: every causal-LM type"
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="also write the results there, as Markdown")
    arguments = parser.parse_intermixed_args(argv)
    output = arguments.output
    if output and (output.is_dir() or not output.parent.is_dir()):
        raise UserError(f"--output: {output} must be a file in a folder that exists.")
    os.environ["HF_HUB_OFFLINE"] = "1"  # some architectures look for kernels on the Hub
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a GPU would compile kernels for each type
    load_libraries()

    from grpo.coverage.page import as_markdown
    from grpo.coverage.sweep import sweep

    results = sweep(arguments.types)
    if output:
        output.write_text(as_markdown(results), encoding="utf-8")
    faulty = [result.model_type for result in results if result.is_fault]
    if faulty:
        raise RunError(f"These types are wrong or failed: {', '.join(faulty)}.")
