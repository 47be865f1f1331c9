"""`TaskManager`: the public curriculum, for a user's own training loop."""

import json
from collections.abc import Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from grpo.curriculum.behavior import Behavior
from grpo.curriculum.config import TaskSettings
from grpo.curriculum.space import Parameters
from grpo.runtime.config import validate
from grpo.runtime.errors import UserError, brief
from grpo.runtime.files import check_format, write_text
from grpo.runtime.seeds import derive_seed

FORMAT_VERSION = 1


class TaskManager:
    """Proposes tasks for each behaviour, a named family of tasks, and learns from their results.

    Use it from one thread at a time.

    Args:
        settings: Maps each behaviour's name to its `TaskSettings`, or to a dict of them.
        restore: Goes on from the state at `state_path`.
        state_path: A JSON file, which is rewritten at each change.
        seed: Decides the proposals, with the results.
    """

    def __init__(
        self,
        settings: Mapping[str, TaskSettings | Mapping[str, Any]] | None = None,
        restore: bool = False,
        *,
        state_path: str | Path | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(settings, Mapping | None):
            raise UserError(f"settings must map each behaviour's name to its own, and is a {type(settings).__name__}.")
        self._behaviors = {name: _make_behavior(name, given, seed) for name, given in (settings or {}).items()}
        self._path = None if state_path is None else Path(state_path).expanduser()
        if restore:
            self._restore()
        elif self._path and self._path.exists() and self._path.stat().st_size:
            raise UserError(f"{self._path} exists. Pass restore=True to go on from it, or another state_path.")

    def get_tasks(self, behavior_name: str, num_samples: int) -> list[Parameters]:
        """`num_samples` tasks, or under active learning at least `num_batch`; the list comes `num_repeat` times."""
        if not isinstance(num_samples, Integral) or num_samples < 0:
            raise UserError(f"num_samples must be a whole number from 0, not {num_samples!r}.")
        tasks = self._find(behavior_name).propose(num_samples)
        self._save()
        return tasks

    def update(self, behavior_name: str, task_perfs: Iterable[tuple[Mapping[str, float], float]]) -> tuple[bool, bool]:
        """Takes tasks, each with its performance, higher being better.

        Returns whether that completed a round, so that the model changed, and whether the environments must be reset.
        No sampler here needs that: the tasks under way stay valid.
        """
        updated = self._find(behavior_name).record(task_perfs)
        self._save()
        return updated, False

    def state_dict(self) -> dict[str, Any]:
        """The state of every behaviour, made of JSON values only."""
        behaviors = {name: behavior.state_dict() for name, behavior in self._behaviors.items()}
        return {"format_version": FORMAT_VERSION, "behaviors": behaviors}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a saved state. A behaviour that the state lacks is left as it is."""
        check_format("The task manager's state", state["format_version"], FORMAT_VERSION)
        for name, saved in state["behaviors"].items():
            self._find(name).load_state_dict(saved)

    def _find(self, name: str) -> Behavior:
        """The behaviour of this name. A team after a `?`, as in `Walker?team=0`, may be left off."""
        behavior = self._behaviors.get(name) or self._behaviors.get(name.partition("?")[0])
        if behavior:
            return behavior
        raise UserError(f"There is no behaviour {name!r}. There are: {', '.join(self._behaviors) or 'none'}.")

    def _save(self) -> None:
        if self._path:
            write_text(self._path, [json.dumps(self.state_dict())])

    def _restore(self) -> None:
        if not self._path or not self._path.is_file():
            raise UserError(f"restore=True, but there is no state at state_path ({self._path}).")
        try:
            self.load_state_dict(json.loads(self._path.read_bytes()))
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{self._path} is damaged, or is not a task manager's state. {brief(error)}") from None


def _make_behavior(name: str, given: Any, seed: int) -> Behavior:
    try:
        settings = validate(TaskSettings, given)
    except UserError as error:
        raise UserError(f"The behaviour {name!r}: {error}") from None
    if not settings.parameters:
        raise UserError(f"The behaviour {name!r} has no parameters.")
    return Behavior(settings, derive_seed(seed, name))
