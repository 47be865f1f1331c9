"""Builds the source of a run's prompts, from its `data` and `curriculum` sections."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from grpo.curriculum.mixed import MixedTasks
from grpo.curriculum.prompts import GeneratedTasks, LearnableRows, RowsByColumns
from grpo.curriculum.sources import ShuffledTasks, TaskSource
from grpo.curriculum.space import Parameters, Space
from grpo.curriculum.streamed import StreamedTasks
from grpo.data.held_out import Split
from grpo.data.prompts import AllTooLong
from grpo.data.rows import Row
from grpo.data.sources import numbered
from grpo.data.splits import ROWS_TRIED, open_held_out, open_tables
from grpo.data.tables import Table, checked_table
from grpo.records import Task
from grpo.rewards.importing import find_function
from grpo.runtime.errors import UserError, brief
from grpo.runtime.seeds import derive_seed
from grpo.trainer.config import RunConfig

_SEEDS_TRIED = 32  # for a prompt that is not held out, at the same parameters
_ROWS_SEARCHED = 1000  # for one that is not held out, over all the parameters


class Prompts:
    """A run's rows: `tables` has the training table and then the held-out ones, which `held_out` has by name.

    Where it `is_endless`, the training table is only a sample of the rows, on which the checks at start-up run.
    """

    def __init__(
        self, config: RunConfig, wanted: Collection[str], train_rows: Any, eval_rows: Any, split: Split | None = None
    ) -> None:
        self._config = config
        self.split = split or Split()
        data = config.data
        curriculum = config.curriculum
        self._wanted = [*wanted, *curriculum.parameters]
        if curriculum.generator:
            if data.path or data.mixture or train_rows is not None:
                raise UserError("Give either curriculum.generator or data to train on.")
            self._generator = find_function(curriculum.generator, "curriculum.generator")[0]
            training, held_out = self._generated_tables(eval_rows)
        else:
            training, held_out = open_tables(data, self._wanted, train_rows, eval_rows, self.split)
        self._avoided = self.split.avoided
        self.held_out = held_out
        self.tables = [training, *held_out.values()]
        self.is_endless = bool(curriculum.generator or training.stream)
        if (training.stream or training.parts) and (curriculum.parameters or curriculum.sampler != "uniform"):
            kind = "a stream" if training.stream else "data.mixture"
            raise UserError(f"A curriculum chooses among the rows of one whole data set, so it cannot go with {kind}.")
        name = training.name
        columns = training.columns
        missing = [parameter for parameter in curriculum.parameters if parameter not in columns]
        if missing:
            raise UserError(f"curriculum.parameters: {name} has no {missing[0]!r}. It has: {', '.join(columns)}.")

    def source(self, tasks: list[Task], make_tasks: Callable[[Table], list[Task]]) -> TaskSource:
        """What chooses the next task to train on."""
        config = self._config
        curriculum = config.curriculum
        table = self.tables[0]

        def make_unless_too_long(prompt_id: int, placed: tuple[str, Row]) -> Task | None:
            made = checked_table(table.name, [placed], config.data, self._wanted, table.image_columns)
            row = dict.fromkeys(table.columns) | made.rows[0]
            pictures = {prompt_id: made.pictures.get(0, ())}
            try:
                return make_tasks(
                    replace(table, rows={prompt_id: row}, places={prompt_id: placed[0]}, pictures=pictures)
                )[0]
            except AllTooLong:
                return None

        def generate(prompt_id: int, parameters: Parameters) -> Task | None:
            row = self._row_to_train_on(prompt_id, parameters)
            if not row:
                return None
            task = make_unless_too_long(prompt_id, (f"with {parameters}", row))
            if not task:
                raise _too_long(parameters)
            return task

        if table.stream:
            shuffle = config.data.shuffle_dataset
            return StreamedTasks(table.stream, make_unless_too_long, self._is_held_out, config.seed, shuffle)
        if table.parts:
            return MixedTasks(tasks, config.seed, config.data.shuffle_dataset, table.parts)
        if curriculum.generator:
            too_long = table.rows.keys() - {task.prompt_id for task in tasks}
            if too_long:
                raise _too_long({name: table.rows[min(too_long)][name] for name in curriculum.parameters})
            return GeneratedTasks(generate, config.seed, curriculum)
        if curriculum.parameters:
            return RowsByColumns(tasks, config.seed, config.data.shuffle_dataset, curriculum, table.name)
        if curriculum.sampler == "learnability":
            return LearnableRows(tasks, config.seed, config.data.shuffle_dataset, curriculum)
        return ShuffledTasks(tasks, config.seed, config.data.shuffle_dataset)

    def _generated_tables(self, eval_rows: Any) -> tuple[Table, dict[str, Table]]:
        data = self._config.data
        tried = self._generated_table(ROWS_TRIED)
        self.split.identify(tried)
        is_generated = eval_rows is None and data.eval_size and not data.eval_path
        rows = self._rows_over_the_range(data.eval_size or 0) if is_generated else eval_rows
        held = open_held_out(data, self._wanted, rows, self.split)
        if self.split.gets_new_seeds(tried.rows.values()):
            return tried, held
        if self._is_all_held_out(tried) and self._is_all_held_out(self._generated_table(_ROWS_SEARCHED)):
            if is_generated:
                raise UserError(
                    f"data.eval_size = {data.eval_size} leaves none of the prompts of {tried.name} to train on: "
                    f"it makes only {len(self.split.avoided)} different ones, and a held-out prompt is not trained on."
                )
            self.split.share(tried)
        return tried, held

    def _generated_table(self, count: int) -> Table:
        name = str(self._config.curriculum.generator)
        return checked_table(name, numbered(self._rows_over_the_range(count), name), self._config.data, self._wanted)

    def _is_all_held_out(self, table: Table) -> bool:
        return self.split.avoided.issuperset(self.split.keys(table).values())

    def _is_held_out(self, placed: tuple[str, Row]) -> bool:
        if not self._avoided:
            return False
        table = checked_table(self.tables[0].name, [placed], self._config.data, self._wanted)
        return self.split.keys(table)[0] in self._avoided

    def _row_to_train_on(self, prompt_id: int, parameters: Parameters) -> Row | None:
        """None if the generator makes only held-out prompts with these parameters."""
        seed = derive_seed(self._config.seed, "generator", prompt_id)
        for _ in range(_SEEDS_TRIED):
            row = self._row(parameters, seed)
            if not self._is_held_out((f"with {parameters}", row)):
                return row
            seed = derive_seed(seed, "again")
        return row if self.split.gets_new_seeds([row]) else None

    def _rows_over_the_range(self, count: int) -> list[dict[str, Any]]:
        tasks = Space(self._config.curriculum.parameters).spread(count)
        return [self._row(parameters, derive_seed("held out", index)) for index, parameters in enumerate(tasks)]

    def _row(self, parameters: Parameters, seed: int) -> dict[str, Any]:
        name = self._config.curriculum.generator
        keywords = {"seed": seed % 2**32, **parameters}
        try:
            row = self._generator(**keywords)
        except Exception as error:  # the user's code
            raise UserError(f"curriculum.generator: {name} failed on {keywords}. {brief(error)}") from error
        if not isinstance(row, Mapping):
            raise UserError(f"curriculum.generator: {name} must return a dict of columns, not {row!r:.60}.")
        return {**parameters, **row}


def _too_long(parameters: Parameters) -> UserError:
    return UserError(
        f"curriculum.generator: with {parameters} the prompt is too long. Narrow the parameters, "
        "raise data.max_prompt_length, or lower rollout.max_completion_length."
    )
