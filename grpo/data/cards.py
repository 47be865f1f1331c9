"""The subsets and splits that a repository's README.md declares under `configs`, as on the Hub."""

import glob
from pathlib import Path
from typing import Any

from datasets.data_files import sanitize_patterns
from huggingface_hub import metadata_load

from grpo.data.folders import Splits, files_in, files_matching, splits_by_name, warn_left_out
from grpo.runtime.errors import UserError, brief

# Any other key tells a loader of `datasets` how to parse the files. A table's separator is found without being told.
_UNDERSTOOD = {"config_name", "data_files", "data_dir", "default", "description", "version", "sep", "delimiter"}

Subset = dict[str, Any]


def declared_subsets(folder: Path) -> dict[str, Subset]:
    card = folder / "README.md"
    try:
        configs = (metadata_load(card) or {}).get("configs") if card.is_file() else None
        return {str(config["config_name"]): config for config in configs or []}
    except Exception as error:  # the text, its YAML, or the shape of `configs`
        raise UserError(f"Cannot read the `configs` at the top of {card}. {brief(error)}") from None


def declared_splits(folder: Path, subsets: dict[str, Subset], name: str | None) -> Splits | None:
    """The files of the subset `name`, or of the default one. None if the card has settings for parsing them."""
    defaults = [key for key, one in subsets.items() if one.get("default") or key == "default" or len(subsets) == 1]
    chosen = subsets.get(name or next(iter(defaults), ""))
    if chosen is None:
        raise UserError(f"Choose one of the subsets of {folder} in data.subset: {', '.join(subsets)}.")
    if not chosen.keys() <= _UNDERSTOOD:
        return None
    declared = {file for one in subsets.values() for file in _files_of(folder, one)}
    warn_left_out([file for file in files_in(folder) if file not in declared], "not among the files in README.md")
    if "data_files" not in chosen:
        return splits_by_name(_base(folder, chosen), _files_of(folder, chosen))
    return _listed_splits(folder, chosen)


def _base(folder: Path, subset: Subset) -> Path:
    return folder / str(subset.get("data_dir") or "")


def _files_of(folder: Path, subset: Subset) -> list[Path]:
    """A clone may hold only some of the subsets."""
    if "data_files" in subset:
        return [file for files in _listed_splits(folder, subset).values() for file in files]
    return files_in(_base(folder, subset)) if _base(folder, subset).is_dir() else []


def _listed_splits(folder: Path, subset: Subset) -> Splits:
    try:
        patterns = sanitize_patterns(subset["data_files"])
    except (TypeError, ValueError) as error:
        raise UserError(f"Cannot read the `data_files` in {folder / 'README.md'}. {brief(error)}") from None
    base = Path(glob.escape(str(_base(folder, subset))))
    splits = {}
    for split, own in patterns.items():
        files: list[Path] = []
        for pattern in own:
            # A file that is named and absent stays, so that reading it says so.
            named = [] if glob.has_magic(pattern) else [_base(folder, subset) / pattern]
            files += files_matching(base / pattern) or named
        splits[split] = list(dict.fromkeys(files))
    return splits
