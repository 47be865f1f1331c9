"""`Reward`, which is a function or a service with its name and weight: how one is made, and checked against data."""

import inspect
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from grpo.rewards.config import RewardConfig
from grpo.rewards.importing import find_function, import_function
from grpo.rewards.maths import column_of_answers, math_answer
from grpo.rewards.service import Service
from grpo.runtime.errors import UserError, brief

_GIVEN_TO_ALL = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_RESERVED_KEYWORDS = (*_GIVEN_TO_ALL, "completion_prefix")


@dataclass(frozen=True)
class Reward:
    """One term of the total reward. `options` are further keywords to call its function with."""

    name: str
    function: Callable[..., Any] | Service
    weight: float = 1.0
    options: Mapping[str, Any] = field(default_factory=dict)
    source: str | None = None  # where another process can import it from
    code: bytes | None = None  # a file's text when the run began, so that an edit cannot reach a later process
    gets_environments: bool = False  # whether it is given the episodes' objects, and so runs where they are

    @property
    def parameters(self) -> dict[str, bool]:
        """The parameters that can be passed by name, each with whether it is required."""
        if isinstance(self.function, Service):
            return dict.fromkeys(self.function.columns, True)
        return {
            name: found.default is found.empty
            for name, found in inspect.signature(self.function).parameters.items()
            if found.kind not in (found.VAR_KEYWORD, found.VAR_POSITIONAL)
        }

    def portable(self) -> "Reward":
        """A copy to pickle for another process, which calls `imported` on it.

        A function with a source is left behind, since its globals may not pickle. The builtin `id` holds its place.
        """
        return replace(self, function=id) if self.source else self

    def imported(self) -> "Reward":
        """The reward that `portable` was called on, with its function imported in this process."""
        return replace(self, function=import_function(self.source, self.code)) if self.source else self

    @property
    def is_built_in(self) -> bool:
        module = getattr(without_partial(self.function), "__module__", "")
        return str(module).startswith("grpo.rewards.")

    @property
    def can_take_environments(self) -> bool:
        """Whether it is a function of the user's that has that parameter, or **kwargs."""
        return callable(self.function) and not self.is_built_in and self.accepts("environments")

    def accepts(self, keyword: str) -> bool:
        assert callable(self.function)
        parameters = inspect.signature(self.function).parameters
        return keyword in parameters or any(found.kind is found.VAR_KEYWORD for found in parameters.values())

    def check(self, columns: Collection[str], table: str, prompt_column: str = "prompt") -> None:
        """Refuses data that lacks a column which the reward needs, or has one which it could not be given.

        `columns` has those of the data, then those that episodes add. `table` is the data's name.
        """
        columns = [column for column in columns if column != "prompt"]  # that one arrives as `prompts`
        for column, times in Counter(columns).items():
            is_hidden = column in _RESERVED_KEYWORDS or times > 1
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

    def check_takes_images(self) -> None:
        """Refuses data with images, if the reward would score their prompts as if they had none."""
        if isinstance(self.function, Service):
            self.function.check_takes_images()

    def needed(self, columns: Collection[str]) -> list[str]:
        """The keywords that it cannot do without, in data that has `columns`."""
        names = [name for name, is_needed in self.parameters.items() if is_needed]
        if without_partial(self.function) is math_answer:
            options = {**getattr(self.function, "keywords", {}), **self.options}
            names.append(column_of_answers(columns, options.get("answer_column")))
        return names

    def _may_read(self, column: str) -> bool:
        if isinstance(self.function, Service):
            return column in self.function.columns
        return not self.is_built_in and self.accepts(column)


def resolve_rewards(
    given: Sequence[Any],
    weights: Sequence[float] | None = None,
    precision: str = "auto",
    settle: Callable[[Sequence[Reward]], list[Reward]] = list,
    may_be_none: bool = False,
) -> list[Reward]:
    """Makes a reward of each function or `RewardConfig` in `given`. Rewards that share a name are numbered.

    `settle` is the agent's say on them: it may add rewards of its own, which `weights` do not count.
    `may_be_none` is for a run that has something else to learn from.
    """
    if weights and len(weights) != len(given):
        raise UserError(f"reward_weights has {len(weights)} weights for {len(given)} rewards.")
    rewards: dict[str, Reward] = {}
    for index, item in enumerate(given):
        reward = _configured(item, precision) if isinstance(item, RewardConfig) else Reward(_name_of(item), item)
        name = reward.name
        while name in rewards:
            name = f"{name}_{index + 1}"
        factor = weights[index] if weights else 1
        rewards[name] = replace(reward, name=name, weight=reward.weight * factor)
    settled = settle(list(rewards.values()))
    if not settled and not may_be_none:
        raise UserError("There is no reward to train on. Set `rewards`.")
    return settled


def wanted_columns(rewards: Sequence[Reward]) -> list[str]:
    """The names of the columns that the rewards have parameters for."""
    return [name for reward in rewards for name in reward.parameters if name not in _RESERVED_KEYWORDS]


def without_partial(function: Any) -> Any:
    """The function that a `partial` wraps, or else `function` itself."""
    return getattr(function, "func", function)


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
    function, code = find_function(config.function, "rewards", or_else=", or a reward model as OWNER/NAME or a folder")
    reward = Reward(
        name=config.name or _name_of(function),
        function=function,
        weight=config.weight,
        options=config.options,
        source=config.function,
        code=code,
    )
    _check_options(reward)
    return reward


def _check_options(reward: Reward) -> None:
    """Refuses an option that the function does not have, and a value that a built-in one cannot use."""
    assert reward.source and callable(reward.function)
    is_ours = reward.source.startswith("grpo.rewards:")
    for option in reward.options:
        # Ours take **kwargs for the columns, where a misspelt option would vanish.
        is_known = option in reward.parameters if is_ours else reward.accepts(option)
        if not is_known:
            known = [name for name in reward.parameters if name not in _RESERVED_KEYWORDS]
            raise UserError(f"The reward {reward.name} has no option {option!r}. It has: {', '.join(known) or 'none'}.")
    if is_ours and reward.options:  # ours are safe to try out; a user's may cost money or keep state
        try:
            empty_row = {name: [None] for name in reward.needed([])}
            keywords = {**empty_row, "completions": [""], "completion_ids": [[0]], **reward.options}
            reward.function(**keywords)
        except (TypeError, ValueError, re.error) as error:
            raise UserError(f"The reward {reward.name} cannot use its options. {brief(error)}") from None


def _name_of(function: Any) -> str:
    return getattr(without_partial(function), "__name__", type(function).__name__)
