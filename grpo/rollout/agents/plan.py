"""Finds a run's environment or tools before any weights load, and later builds the worker that plays them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from transformers.utils import get_json_schema

from grpo.data.chat_template import set_chat_template
from grpo.data.config import DataConfig
from grpo.data.prompts import make_tasks
from grpo.data.tables import Table, is_prefilled
from grpo.envs.config import EpisodesConfig
from grpo.records import Task
from grpo.rewards.digests import packages_imported
from grpo.rewards.functions import call_imported, find_function
from grpo.rewards.scorer import Scorer
from grpo.rollout.agents.rounds import Rounds
from grpo.rollout.agents.template import Template
from grpo.rollout.agents.tool_worker import Tool
from grpo.rollout.agents.tools import ToolRunner
from grpo.rollout.agents.worker import EpisodeWorker
from grpo.rollout.agents.worlds import InThreadTextWorld, TextWorld, ToolWorld, World
from grpo.rollout.engines.interface import Engine
from grpo.rollout.engines.local.engine import LocalEngine
from grpo.rollout.worker import ResponseWorker, Rollouts
from grpo.runtime.errors import UserError, brief

# Their timeouts raise on any thread but the main one, which inside a `try` would pass for a wrong answer.
_USERS_OF_SIGNALS = {"signal", "math_verify", "timeout_decorator"}


class Episodes:
    """False where a response is one turn. `env_factory` and `tools` are given from Python, in place of the settings."""

    def __init__(self, config: EpisodesConfig, env_factory: Any = None, tools: Sequence[Any] | None = None) -> None:
        self._config = config
        self._factory = env_factory
        self._results_as_text = False
        self._prepared: Any = None
        self._variables: dict[str, Any] = {}
        needs_calling_thread = bool(env_factory)
        if config.env and not env_factory:
            factory, code = find_function(config.env, "episodes.env")
            self._factory = partial(call_imported, config.env, code)
            needs_calling_thread = not _USERS_OF_SIGNALS.isdisjoint(packages_imported(factory, config.env))
        self._is_env_in_thread = needs_calling_thread and not config.processes
        found = list(map(_find_tool, tools or config.tools))
        self.schemas = [_schema(tool.function) for tool in found]
        self._tools = {schema["function"]["name"]: tool for schema, tool in zip(self.schemas, found, strict=True)}
        if len(self._tools) < len(found):
            raise UserError("Two tools have the same name, so the policy could call only one.")
        if self._factory and self._tools:
            raise UserError("Give either an environment or tools.")
        if not self and config != EpisodesConfig():
            raise UserError("The settings under `episodes` need episodes.env or episodes.tools.")

    def __bool__(self) -> bool:
        return bool(self._factory or self._tools)

    @property
    def columns_wanted(self) -> list[str]:
        return [*self._config.columns, "seed"] if self._factory else []

    @property
    def columns_added(self) -> list[str]:
        """What rewards get beside the data's columns."""
        return ["env_reward"] if self._factory else []

    def state_dict(self) -> dict[str, bool]:
        return {"results_as_text": self._results_as_text}

    def load_state_dict(self, state: dict[str, bool] | None) -> None:
        """A checkpoint without one is of a run whose rewards got tools' results as text, and they go on doing so."""
        self._results_as_text = state["results_as_text"] if state else True

    def make_tasks(self, table: Table, data: DataConfig, tokenizer: Any, limit: int | None) -> list[Task]:
        """Also gives the tokenizer `data.chat_template`."""
        if tokenizer is not self._prepared:  # a stream comes here with each row
            self._prepare(tokenizer, data)
        if missing := [name for name in self._config.columns if name not in table.columns]:
            raise UserError(
                f"episodes.columns: {table.name} has no {missing[0]!r}. It has: {', '.join(table.columns)}."
            )
        tasks = make_tasks(table, data, tokenizer, limit, self.schemas)
        if self and any(isinstance(task.prompt, str) for task in tasks):
            raise UserError("Episodes of several turns go through the chat template, so data.chat cannot be false.")
        if self and any(is_prefilled(task.prompt) for task in tasks):
            raise UserError(
                "Episodes of several turns cannot start from a prefilled turn. "
                f"Leave out data.prefill, and end no prompt in {table.name} with the assistant's turn."
            )
        for task in tasks if self._factory else []:
            if (seed := task.columns.get("seed")) not in (None, "") and not str(seed).strip().isdecimal():
                raise UserError(f"{table.place(task.prompt_id)}: the seed {seed!r:.40} is no whole number.")
        return tasks

    @contextmanager
    def worker(self, engine: Engine, scorer: Scorer, tokenizer: Any, stop_ids: Collection[int]) -> Iterator[Rollouts]:
        if not self:
            yield ResponseWorker(engine, scorer, tokenizer)
            return
        config, template = self._config, Template(tokenizer, stop_ids, self.schemas, self._variables)
        size = config.pool_size or (8 if config.processes else 256)
        world: World
        if self._tools:
            runner = ToolRunner(self._tools, scorer.config.workers, config.timeout)
            world = ToolWorld(runner, template, self._results_as_text)
        elif self._is_env_in_thread:
            world = InThreadTextWorld(self._factory, config, size, template)
        else:
            world = TextWorld(self._factory, config, size, template)
        with closing(world):
            rounds = Rounds(size, in_step=isinstance(engine, LocalEngine))
            yield EpisodeWorker(engine, scorer, tokenizer, world, template, rounds, config, self._tools.values())

    def _prepare(self, tokenizer: Any, data: DataConfig) -> None:
        set_chat_template(tokenizer, data)
        if self:
            Template(tokenizer, (), self.schemas, data.chat_template_kwargs)  # for its checks
        self._prepared, self._variables = tokenizer, data.chat_template_kwargs


def _find_tool(given: Any) -> Tool:
    if callable(given):
        return Tool(given)
    function, code = find_function(given, "episodes.tools")
    return Tool(function, given, code)


def _schema(tool: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_json_schema(tool)
    except Exception as error:  # its own two kinds, and whatever an odd callable causes
        raise UserError(
            f"The tool {getattr(tool, '__name__', tool)} needs type hints, and a docstring with a line for each "
            f"argument under `Args:`. {brief(error)}"
        ) from None
