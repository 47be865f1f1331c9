"""What an evaluation takes from the run that trained its policy: how prompts were made, and which were held out."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from grpo.data.config import DataConfig, EvalDataConfig
from grpo.data.held_out import Split
from grpo.data.saved_splits import PositionalSplit, has_split, read_split
from grpo.data.sources import has_splits
from grpo.data.splits import has_prompts, open_table_to_measure
from grpo.data.tables import Table
from grpo.evaluation.config import EvalConfig, EvalRewardConfig
from grpo.evaluation.folder import EvaluationFolder, digest
from grpo.runtime.checkpoint import read_checkpoint
from grpo.runtime.config import read_yaml, validate
from grpo.runtime.console import say, warn

_AROUND_THE_PROMPT = ("system_prompt", "few_shot", "prefill", "chat", "chat_template_kwargs")
_FROM_THE_ROW = ("prompt_column", "prompt_template")

Data = TypeVar("Data", bound=EvalDataConfig)


def run_of(model: str) -> Path | None:
    """The run folder that `model` is, or whose `final/` or checkpoint it is."""
    path = Path(model).expanduser().resolve()
    if path.name == "final":
        path = path.parent
    elif path.parent.name == "checkpoints":
        path = path.parent.parent
    return path if (path / "run.json").exists() and (path / "config.yaml").exists() else None


def prompted_as_trained(config: EvalConfig) -> EvalConfig:
    """With what shaped the prompts in its model's run, or else its baseline's, unless the user has set that."""
    trained = {name: _settings_of(name) for name in (config.model, config.baseline) if name}
    trained = {name: settings for name, settings in trained.items() if settings}
    if not trained:
        return config
    (name, settings), *others = trained.items()
    # A trained policy's tokenizer has its run's chat template, and another policy's may not.
    shaping = (*_AROUND_THE_PROMPT, "chat_template") if config.baseline else _AROUND_THE_PROMPT
    data = _inherited(config.data, settings["data"], shaping, name)
    for other, theirs in others:
        compared = (key for key in shaping if key not in config.data.model_fields_set)
        if differing := [key for key in compared if theirs["data"].get(key) != settings["data"].get(key)]:
            warn(f"Both policies get the same prompts, though {other} was trained with another data.{differing[0]}.")
    episodes = settings.get("episodes", {})
    ours = config.episodes.model_dump(exclude_unset=True)
    if (episodes.get("env") or episodes.get("tools")) and not ours.keys() & {"env", "tools"}:
        say(f"As in the run of {name}: episodes.")
        config = config.model_copy(update={"episodes": validate(type(config.episodes), episodes | ours)})
    return config.model_copy(update={"data": data})


def policy_prompted_as_trained(config: EvalRewardConfig) -> EvalRewardConfig:
    """As `prompted_as_trained`, for the `policy` whose responses a reward ranks."""
    if not config.policy or not (settings := _settings_of(config.policy)):
        return config
    data = _inherited(config.data, settings["data"], _AROUND_THE_PROMPT, config.policy)
    return config.model_copy(update={"data": data})


def open_prompts(
    data: EvalDataConfig, wanted: Collection[str], scene: Collection[str], run: Path | None, folder: EvaluationFolder
) -> Table:
    """The rows to measure. Of the data that `run` took its held-out rows from, they are those rows."""
    theirs = read_yaml(run / "config.yaml").get("data", {}) if run else {}
    is_theirs = run and _held_out_source(data) and _held_out_source(data) == _held_out_source(DataConfig(**theirs))
    split = read_split(run, theirs, scene, data) if run and is_theirs else Split(scene)
    table = open_table_to_measure(data, wanted, split)
    begun_on = folder.recorded("the data")
    if data.eval_size and begun_on not in (None, digest(table.rows.items())) and not is_theirs:
        by_position = open_table_to_measure(data, wanted, PositionalSplit(scene))  # as the first releases chose
        if begun_on == digest(by_position.rows.items()):
            return by_position
    return table


def count_trained_on(model: str, table: Table, scene: Collection[str]) -> int | None:
    """How many rows have a prompt from the training data of `model`'s run. None where that is not recorded."""
    if not (run := run_of(model)) or not has_split(run):
        return None
    split = read_split(run, {}, scene)
    if not split.trained or split.gets_new_seeds(table.rows.values()):
        return None
    return sum(key in split.trained for key in split.keys(table).values())


def _settings_of(model: str) -> dict[str, Any]:
    """Those of the run that trained it, or nothing. A checkpoint has its own, wherever it is."""
    path = Path(model).expanduser()
    if (path / "state.json").exists():
        settings = read_checkpoint(path, verify=False).get("config", {})
    else:
        settings = read_yaml(run / "config.yaml") if (run := run_of(model)) else {}
    return settings if "data" in settings else {}


def _inherited(ours: Data, theirs: Mapping[str, Any], shaping: Collection[str], name: str) -> Data:
    """The run's prompt column or template applies only to rows that have its columns."""
    defaults = DataConfig().model_dump(mode="json")
    given = ours.model_dump(exclude_unset=True)
    offered = {key: value for key, value in theirs.items() if value != defaults.get(key) and key not in given}
    taken = {key: offered[key] for key in shaping if key in offered}
    from_the_row = {key: offered[key] for key in _FROM_THE_ROW if key in offered}
    if from_the_row and not given.keys() & set(_FROM_THE_ROW):
        if has_prompts(validate(type(ours), given | from_the_row)):
            taken |= from_the_row
        elif "prompt_template" in from_the_row:
            warn(f"These rows do not fit the data.prompt_template of {name}, so their prompts are used as they are.")
    if taken:
        say(f"As in the run of {name}: {', '.join(f'data.{key}' for key in taken)}.")
    return validate(type(ours), given | taken)


def _held_out_source(data: DataConfig) -> list[tuple[Any, ...]]:
    """Where the settings take held-out rows from. Empty if they hold none out."""
    is_separate = data.eval_path or data.eval_split
    if not is_separate and not data.eval_size:
        return []
    sets = [(one.path, one.subset, one.split) for one in data.mixture if not data.eval_path]
    sources = []
    for path, subset, split in sets or [(data.eval_path or data.path or "", data.subset, None)]:
        split = data.held_out_split if is_separate else split or data.split
        sources.append((Path(path).expanduser().resolve(), *((subset, split) if has_splits(path) else ())))
    return sources
