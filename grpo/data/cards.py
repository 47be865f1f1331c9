"""Reads a dataset card: the subsets and splits that a folder's README.md declares under `configs`, as on the Hub."""

import glob
from pathlib import Path
from typing import Any

from datasets.data_files import sanitize_patterns
from huggingface_hub import metadata_load

from grpo.data.folders import FilesBySplit, files_in, files_matching, splits_by_name, warn_left_out
from grpo.runtime.errors import UserError, brief

# Any other key tells a loader of `datasets` how to parse the files. A CSV's separator is found without being told.
_UNDERSTOOD = {"config_name", "data_files", "data_dir", "default", "description", "version", "sep", "delimiter"}

Subset = dict[str, Any]  # one entry of `configs`


def declared_subsets(folder: Path) -> dict[str, Subset]:
    """The card's subsets, by name. Empty if the folder has no card, or the card no `configs`."""
    card = folder / "README.md"
    try:
        metadata = metadata_load(card) if card.is_file() else None
        configs = (metadata or {}).get("configs") or []
        return {str(config["config_name"]): config for config in configs}
    except Exception as error:  # the text, its YAML, or the shape of `configs`
        raise UserError(f"Cannot read the `configs` at the top of {card}. {brief(error)}") from None


def declared_splits(folder: Path, subsets: dict[str, Subset], name: str | None) -> FilesBySplit | None:
    """The files of the subset `name`, or of the default one. None if the card has settings for parsing them."""
    chosen = subsets.get(name or _default_name(subsets))
    if chosen is None:
        raise UserError(f"Choose one of the subsets of {folder} in data.subset: {', '.join(subsets)}.")
    if not chosen.keys() <= _UNDERSTOOD:
        return None
    declared = {file for one in subsets.values() for file in _files_of(folder, one)}
    warn_left_out([file for file in files_in(folder) if file not in declared], "not among the files in README.md")
    if "data_files" not in chosen:
        return splits_by_name(_data_dir(folder, chosen), _files_of(folder, chosen))
    return _listed_splits(folder, chosen)


def _default_name(subsets: dict[str, Subset]) -> str:
    """The name of the subset to read if none is asked for. Empty if the user has to choose."""
    for name, subset in subsets.items():
        if subset.get("default") or name == "default" or len(subsets) == 1:
            return name
    return ""


def _data_dir(folder: Path, subset: Subset) -> Path:
    return folder / str(subset.get("data_dir") or "")


def _files_of(folder: Path, subset: Subset) -> list[Path]:
    """A subset's files, of all splits. Its folder may be absent, since a clone may hold only some of the subsets."""
    if "data_files" in subset:
        return [file for files in _listed_splits(folder, subset).values() for file in files]
    data_dir = _data_dir(folder, subset)
    return files_in(data_dir) if data_dir.is_dir() else []


def _listed_splits(folder: Path, subset: Subset) -> FilesBySplit:
    """The files that a subset lists under `data_files`."""
    try:
        patterns = sanitize_patterns(subset["data_files"])
    except (TypeError, ValueError) as error:
        raise UserError(f"Cannot read the `data_files` in {folder / 'README.md'}. {brief(error)}") from None
    data_dir = _data_dir(folder, subset)
    splits = {}
    for split, patterns_of_split in patterns.items():
        files = [file for pattern in patterns_of_split for file in _files_named(data_dir, pattern)]
        splits[split] = list(dict.fromkeys(files))
    return splits


def _files_named(data_dir: Path, pattern: str) -> list[Path]:
    """The files that a name or a glob stands for. A file that is named and absent stays, so that reading it says so."""
    files = files_matching(Path(glob.escape(str(data_dir))) / pattern)
    if files or glob.has_magic(pattern):
        return files
    return [data_dir / pattern]
