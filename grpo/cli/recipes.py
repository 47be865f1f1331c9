"""`grpo recipes`: copies the recipes and launch files into a folder."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from grpo.runtime.recipes import copy_recipes


def recipes(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("grpo recipes", description="Copies recipes/ and launch/. Overwrites nothing.")
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), help="default: the working folder")
    copy_recipes(parser.parse_args(argv).folder)
