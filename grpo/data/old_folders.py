"""Whether a run that read its folders through `datasets`, as those that record no inputs did, gets the same files."""

import os
import re
from pathlib import Path

import datasets

from grpo.data.config import DataConfig
from grpo.data.folders import listed
from grpo.data.sources import splits_of_folder
from grpo.runtime.errors import UserError


def check_same_files(data: DataConfig) -> None:
    """Such a run knows its rows by position alone, so one file more, or another order, would give it other rows."""
    sets = [(one.path, one.subset, one.split or data.split) for one in data.mixture]
    if data.path:
        sets.append((data.path, data.subset, data.split))
    if data.eval_path:
        sets.append((data.eval_path, data.subset, data.eval_split or "test"))
    elif data.eval_split:
        sets += [(path, subset, data.eval_split) for path, subset, _ in sets]
    for path, subset, split in sets:
        for name in re.sub(r"\[.*?]|\s", "", split).split("+"):
            _check_split(Path(path).expanduser(), subset, name)


def _check_split(folder: Path, subset: str | None, split: str) -> None:
    splits = splits_of_folder(folder, subset)
    if not splits:
        return
    now = [_name(file) for file in splits.get(split, [])]
    before = [_name(Path(file)) for file in _files_of_datasets(folder, subset, split)]
    if before and before != now:
        added = [file for file in now if file not in before]
        change = f"It skipped {listed(added)}" if added else f"They are now {listed(now) or 'in another split'}"
        raise UserError(
            f"The run was saved by an earlier grpo, which read the {split} split of {folder} from {listed(before)}. "
            f"{change}, so the run would go on with other rows. To resume, leave only the run's files in the folder, "
            "or list them in that order under `configs` in its README.md. To train on all, use a new output_dir."
        )


def _name(file: Path) -> Path:
    """The file itself may be a link into a cache."""
    return Path(os.path.realpath(file.parent), file.name)


def _files_of_datasets(folder: Path, subset: str | None, split: str) -> list[str]:
    """Empty if it cannot read the folder, which is then not the one that the run had."""
    try:
        return list(datasets.load_dataset_builder(str(folder), subset).config.data_files[split])
    except Exception:  # each builder has errors of its own
        return []
