"""Finds reward functions, and checks them against the data's columns."""

import importlib
import importlib.util
import inspect
import re
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, reduce
from pathlib import Path
from typing import Any

from grpo.rewards.config import RewardConfig
from grpo.rewards.maths import column_of_answers, math_answer
from grpo.rewards.service import Service
from grpo.runtime.errors import UserError, brief
from grpo.runtime.seeds import derive_seed

_GIVEN_TO_ALL = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
KEYWORDS = (*_GIVEN_TO_ALL, "completion_prefix")


@dataclass(frozen=True)
class Reward:
    name: str
    function: Callable[..., Any] | Service
    weight: float = 1.0
    options: Mapping[str, Any] = field(default_factory=dict)
    source: str | None = None  # where another process can import it from
    code: bytes | None = None  # a file's text when the run began, so that an edit cannot reach a later process

    @property
    def parameters(self) -> dict[str, bool]:
        """Those that can be passed by name, each with whether it must be."""
        if isinstance(self.function, Service):
            return dict.fromkeys(self.function.columns, True)
        return {
            name: found.default is found.empty
            for name, found in inspect.signature(self.function).parameters.items()
            if found.kind not in (found.VAR_KEYWORD, found.VAR_POSITIONAL)
        }

    def portable(self) -> "Reward":
        """To pickle for another process. A function with a source is `imported` there: its globals may not pickle."""
        return replace(self, function=id) if self.source else self

    def imported(self) -> "Reward":
        return replace(self, function=import_function(self.source, self.code)) if self.source else self

    @property
    def is_built_in(self) -> bool:
        function = getattr(self.function, "func", self.function)
        return str(getattr(function, "__module__", "")).startswith("grpo.rewards.")

    def accepts(self, keyword: str) -> bool:
        assert callable(self.function)
        parameters = inspect.signature(self.function).parameters
        return keyword in parameters or any(found.kind is found.VAR_KEYWORD for found in parameters.values())

    def check(self, columns: Collection[str], table: str, prompt_column: str = "prompt") -> None:
        """`columns` has those of the table, then those that episodes add."""
        columns = [column for column in columns if column != "prompt"]  # that one arrives as `prompts`
        for column, times in Counter(columns).items():
            is_hidden = column in KEYWORDS or times > 1
            if is_hidden and column != prompt_column and self._may_read(column):
                raise UserError(
                    f"{table} has a column {column!r}, which the reward {self.name} cannot get: "
                    "the trainer passes its own value under that name. Rename the column, or remove it."
                )
        for name in self.needed(columns):
            if name not in (*_GIVEN_TO_ALL, *columns, *self.options):
                raise UserError(
                    f"The reward {self.name} needs {name!r}, which {table} does not have. Its columns are: "
                    f"{', '.join(columns) or 'the prompt alone'}. "
                    f"Every reward is also given {', '.join(_GIVEN_TO_ALL)}."
                )

    def needed(self, columns: Collection[str]) -> list[str]:
        """The keywords that it cannot do without, in data that has `columns`."""
        names = [name for name, is_needed in self.parameters.items() if is_needed]
        if getattr(self.function, "func", self.function) is math_answer:
            options = {**getattr(self.function, "keywords", {}), **self.options}
            names.append(column_of_answers(columns, options.get("answer_column")))
        return names

    def _may_read(self, column: str) -> bool:
        if isinstance(self.function, Service):
            return column in self.function.columns
        return not self.is_built_in and self.accepts(column)


def resolve_rewards(
    given: Sequence[Any], weights: Sequence[float] | None = None, precision: str = "auto"
) -> list[Reward]:
    """`given` holds functions and `RewardConfig`s. Rewards that share a name are numbered."""
    if not given:
        raise UserError("There is no reward to train on. Set `rewards`.")
    if weights and len(weights) != len(given):
        raise UserError(f"reward_weights has {len(weights)} weights for {len(given)} rewards.")
    rewards: dict[str, Reward] = {}
    for index, item in enumerate(given):
        reward = _configured(item, precision) if isinstance(item, RewardConfig) else Reward(_name_of(item), item)
        name = reward.name
        while name in rewards:
            name = f"{name}_{index + 1}"
        rewards[name] = replace(reward, name=name, weight=reward.weight * (weights[index] if weights else 1))
    return list(rewards.values())


def wanted_columns(rewards: Sequence[Reward]) -> list[str]:
    return [name for reward in rewards for name in reward.parameters if name not in KEYWORDS]


def find_function(source: str, setting: str, or_else: str = "") -> tuple[Callable[..., Any], bytes | None]:
    """What the `setting` names, and the text of its file."""
    location, _, name = source.rpartition(":")
    if not location or not name:
        raise UserError(f"{setting}: write {source!r} as module:function or file.py:function{or_else}.")
    if location.endswith(".py") and not Path(location).expanduser().is_file():
        raise UserError(f"{setting}: there is no file {location} (looked from {Path.cwd()}).")
    code = Path(location).expanduser().read_bytes() if location.endswith(".py") else None
    return import_function(source, code, setting), code


def import_function(source: str, code: bytes | None, setting: str = "rewards") -> Callable[..., Any]:
    location, _, name = source.rpartition(":")
    path = Path(location).expanduser().absolute()
    # At the end of the path, a user's files can import their neighbours and cannot hide a library.
    if (folder := str(Path.cwd() if code is None else path.parent)) not in sys.path:
        sys.path.append(folder)
    try:
        module = importlib.import_module(location) if code is None else _import_file(path, code)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        raise UserError(
            f"{setting}: cannot import {location}{f', line {lines[-1]}' if lines else ''}. {brief(error)}"
        ) from None
    function = reduce(lambda holder, part: getattr(holder, part, None), name.split("."), module)
    if not callable(function):
        offered = [key for key, value in vars(module).items() if inspect.isfunction(value) and key[0] != "_"]
        raise UserError(f"{setting}: {location} has no function {name!r}. It has: {', '.join(offered) or 'none'}.")
    return function


def call_imported(source: str, code: bytes | None, *arguments: Any) -> Any:
    """Stands for what a file defines, which another process could not unpickle."""
    return import_function(source, code)(*arguments)


@cache
def _import_file(path: Path, code: bytes) -> Any:
    """Runs a file once for all its functions, and again if it has been edited."""
    spec = importlib.util.spec_from_file_location(f"grpo_reward_{derive_seed(str(path)):x}", path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(code, path, "exec"), vars(module))
    return module


def _configured(config: RewardConfig, precision: str) -> Reward:
    # Imported here, since the processes that run functions need neither torch nor a client.
    if config.classifier:
        from grpo.rewards.classifier import ClassifierReward

        name = config.name or Path(config.classifier.model or "").absolute().name
        return Reward(name, ClassifierReward(config.classifier, precision), config.weight)
    if config.judge:
        from grpo.rewards.judge import Judge

        return Reward(config.name or "judge", Judge(config.judge), config.weight)
    assert config.function is not None
    function, code = find_function(config.function, "rewards", ", or a reward model as OWNER/NAME or a folder")
    reward = Reward(config.name or _name_of(function), function, config.weight, config.options, config.function, code)
    # Nearly every reward takes **kwargs for the columns, where a misspelt option would vanish.
    built_in = config.function.startswith("grpo.rewards:")
    for option in config.options:
        if not (option in reward.parameters if built_in else reward.accepts(option)):
            known = [name for name in reward.parameters if name not in KEYWORDS]
            raise UserError(f"The reward {reward.name} has no option {option!r}. It has: {', '.join(known) or 'none'}.")
    if built_in and config.options:  # ours are safe to try out; a user's may cost money or keep state
        try:
            empty_row = {name: [None] for name in reward.needed([])}
            function(**{**empty_row, "completions": [""], "completion_ids": [[0]], **config.options})
        except (TypeError, ValueError, re.error) as error:
            raise UserError(f"The reward {reward.name} cannot use its options. {brief(error)}") from None
    return reward


def _name_of(function: Any) -> str:
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)
