"""What an evaluation takes from the run that trained its policy: how prompts were made, and which were held out."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from grpo.data.builtin import BLANK
from grpo.data.config import DataConfig, EvalDataConfig
from grpo.data.held_out import Split
from grpo.data.saved_splits import PositionalSplit, has_split, read_split
from grpo.data.sources import has_splits
from grpo.data.splits import has_columns_of_images, has_prompts, open_table_to_measure
from grpo.data.tables import Table
from grpo.envs.config import EpisodesConfig
from grpo.evaluation.config import EvalConfig, EvalRewardConfig, Evaluation
from grpo.evaluation.digests import digest
from grpo.evaluation.folder import EvaluationFolder
from grpo.runtime.checkpoint import read_checkpoint
from grpo.runtime.config import read_yaml, validate
from grpo.runtime.console import say, warn
from grpo.runtime.errors import UserError

_AROUND_THE_PROMPT = (
    "system_prompt",
    "few_shot",
    "prefill",
    "chat",
    "chat_template_kwargs",
    "image_columns",
    "max_images",
    "max_image_pixels",
)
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
    """`config` with the settings that made the prompts in its model's run, or else in its baseline's.

    A setting that the user gave stays.
    """
    trained = {name: _settings_of(name) for name in (config.model, config.baseline) if name}
    trained = {name: settings for name, settings in trained.items() if settings}
    if not trained:
        return config
    name, *other_names = trained
    settings = trained[name]
    # A trained policy's tokenizer has its run's chat template, and another policy's may not.
    keys = (*_AROUND_THE_PROMPT, "chat_template") if config.baseline else _AROUND_THE_PROMPT
    data = _inherited_data(config.data, settings["data"], keys, name)
    inherited = [key for key in keys if key not in config.data.model_fields_set]
    defaults = DataConfig().model_dump(mode="json")
    own_data = defaults | settings["data"]
    for other in other_names:
        other_data = defaults | trained[other]["data"]
        differing = [key for key in inherited if other_data[key] != own_data[key]]
        if differing:
            warn(f"Both policies get the same prompts, though {other} was trained with another data.{differing[0]}.")
    episodes = _inherited_episodes(config.episodes, settings.get("episodes", {}), name)
    if episodes.may_score_itself and "rewards" not in config.model_fields_set:
        config = config.model_copy(update={"rewards": []})  # and not the default, as in training
    return config.model_copy(update={"data": data, "episodes": episodes, **_inherited_processor(config, settings)})


def policy_prompted_as_trained(config: EvalRewardConfig) -> EvalRewardConfig:
    """As `prompted_as_trained`, for the `policy` whose responses a reward ranks."""
    if not config.policy:
        return config
    settings = _settings_of(config.policy)
    if not settings:
        return config
    data = _inherited_data(config.data, settings["data"], _AROUND_THE_PROMPT, config.policy)
    return config.model_copy(update={"data": data, **_inherited_processor(config, settings)})


def check_needs_no_data(data: EvalDataConfig, run: Path) -> None:
    """Refuses blank rows in place of data that was left out, if the run's environment had data to `reset` with."""
    theirs = read_yaml(run / "config.yaml").get("data", {})
    if data.path == BLANK and theirs.get("prompt_optional") and theirs.get("path") != BLANK:
        raise UserError(f"{run} was trained on data. Set data.path to the rows to measure, or to {BLANK} for none.")


def open_prompts(
    data: EvalDataConfig,
    wanted: Collection[str],
    scene: Collection[str],
    run: Path | None,
    folder: EvaluationFolder,
    can_see: Callable[[], bool],
) -> Table:
    """The rows to measure. If `data` is what `run` took its held-out rows from, they are those very rows.

    `wanted` are the columns that rewards and episodes read, and `scene` those that set an episode up. `can_see`
    says whether the policy does.
    """
    settings = read_yaml(run / "config.yaml") if run else {}
    source = _held_out_source(data) if _is_of_grpo(settings) else []
    if run and source:
        theirs = settings.get("data", {})
        for name, own in DataConfig(**theirs).by_held_out_set.items():
            if source == _held_out_source(own):
                return open_table_to_measure(data, wanted, read_split(run, theirs, scene, data), name)
    table = open_table_to_measure(data, wanted, Split(scene, can_see))
    begun_on = folder.recorded("the data")
    if data.eval_size and begun_on not in (None, digest(table.rows.items())):
        # An evaluation that 0.1.0 began chose its rows by position.
        by_position = open_table_to_measure(data, wanted, PositionalSplit(scene))
        if begun_on == digest(by_position.rows.items()):
            return by_position
    return table


def count_trained_on(model: str, table: Table, scene: Collection[str]) -> int | None:
    """How many rows have a prompt from the training data of `model`'s run. None where that is not recorded."""
    run = run_of(model)
    if not run or not has_split(run):
        return None
    split = read_split(run, {}, scene)
    if not split.trained or split.gets_new_seeds(table.rows.values()):
        return None
    return sum(key in split.trained for key in split.keys(table).values())


def _settings_of(model: str) -> dict[str, Any]:
    """The settings of the run that trained `model`, or nothing. A checkpoint has its own, wherever it is."""
    path = Path(model).expanduser()
    if (path / "state.json").exists():
        settings = read_checkpoint(path, verify=False).get("config", {})
    else:
        run = run_of(model)
        settings = read_yaml(run / "config.yaml") if run else {}
    if "data" not in settings:
        return {}
    if not _is_of_grpo(settings):  # it has no such setting, and has not chosen to show the model no image
        settings["data"]["image_columns"] = DataConfig().image_columns
    return settings


def _is_of_grpo(settings: Mapping[str, Any]) -> bool:
    """Whether a run's settings are those of `grpo train`, and not of a run on a fixed data set."""
    return "rollout" in settings


def _inherited_data(ours: Data, theirs: Mapping[str, Any], keys: Collection[str], name: str) -> Data:
    """`ours`, with each of `keys` that the user left unset taken from `theirs`, the settings of the run of `name`.

    That run's prompt column or template is taken too, if our rows have the columns that it needs.
    """
    defaults = DataConfig().model_dump(mode="json")
    given = ours.model_dump(exclude_unset=True)
    offered = {key: value for key, value in theirs.items() if value != defaults.get(key) and key not in given}
    taken = {key: offered[key] for key in keys if key in offered}
    from_the_row = {key: offered[key] for key in _FROM_THE_ROW if key in offered}
    if from_the_row and not given.keys() & set(_FROM_THE_ROW):
        if has_prompts(validate(type(ours), given | from_the_row)):
            taken |= from_the_row
        elif "prompt_template" in from_the_row:
            warn(f"These rows do not fit the data.prompt_template of {name}, so their prompts are used as they are.")
    predates_images = "image_columns" not in theirs and "image_columns" not in given
    if predates_images and has_columns_of_images(validate(type(ours), given | taken)):
        taken["image_columns"] = []
    if taken:
        say(f"As in the run of {name}: {', '.join(f'data.{key}' for key in taken)}.")
    return validate(type(ours), given | taken)


def _inherited_processor(ours: Evaluation, theirs: Mapping[str, Any]) -> dict[str, Any]:
    """`processor_kwargs`: those of the run whose settings are `theirs`, unless the user has set them."""
    if "processor_kwargs" in ours.model_fields_set:
        return {}
    return {"processor_kwargs": theirs.get("loading", {}).get("processor_kwargs", {})}


def _inherited_episodes(ours: EpisodesConfig, theirs: Mapping[str, Any], name: str) -> EpisodesConfig:
    """`ours`, with the environment, tools or agent of the run of `name` unless the user has set any of them."""
    given = ours.model_dump(exclude_unset=True)
    kinds = ("env", "environment_factory", "tools", "agent")
    if given.keys() & kinds:
        return ours
    if not any(map(theirs.get, kinds)):
        if _played_episodes(name):
            warn(
                f"{name} was trained on episodes whose code was given from Python, and this evaluates single "
                f"responses. To evaluate episodes, name that code in one of episodes.{', '.join(kinds)}."
            )
        return ours
    say(f"As in the run of {name}: episodes.")
    return validate(EpisodesConfig, {**theirs, **given})


def _played_episodes(model: str) -> bool:
    """Whether the run that trained `model` had episodes of several turns, by its metrics."""
    run = run_of(model)
    if not run or not (run / "metrics.jsonl").exists():
        return False
    with (run / "metrics.jsonl").open("rb") as metrics:
        return b"episodes/turns" in metrics.readline()


def _held_out_source(data: DataConfig) -> list[tuple[Any, ...]]:
    """Where the settings take held-out rows from. Empty if they hold none out."""
    is_separate = data.eval_path or data.eval_split
    if not is_separate and not data.eval_size:
        return []
    if data.mixture and not data.eval_path:
        datasets = [(one.path, one.subset, one.split) for one in data.mixture]
    else:
        datasets = [(data.held_out_path or "", data.subset, None)]
    sources: list[tuple[Any, ...]] = []
    for path, subset, own_split in datasets:
        location = Path(path).expanduser().resolve()
        split = data.held_out_split if is_separate else own_split or data.split
        sources.append((location, subset, split) if has_splits(path) else (location,))
    return sources
