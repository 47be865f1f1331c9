"""A run's prompts and code, and how a checkpoint goes on when they have changed."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from grpo.curriculum.outlined import OutlinedTasks
from grpo.curriculum.sources import Moves, ShuffledTasks, TaskSource
from grpo.data.config import UNNAMED
from grpo.data.digests import digest_of
from grpo.data.held_out import Split
from grpo.data.saved_splits import read_split
from grpo.data.sight import check_image_columns
from grpo.data.splits import named_sets, open_held_out
from grpo.data.tables import Table
from grpo.evaluation.digests import digests_of_code
from grpo.evaluation.runs import count_trained_on
from grpo.records import Task
from grpo.rewards.functions import Reward, wanted_columns
from grpo.rollout.agents.plan import AgentPlan
from grpo.rollout.scheduler_state import with_rewards_dropped
from grpo.runtime.checkpoint import Checkpoint
from grpo.runtime.config import flatten
from grpo.runtime.console import say, warn
from grpo.runtime.errors import UserError
from grpo.trainer.config import RunConfig
from grpo.trainer.tasks import Prompts

MakeTasks = Callable[[Table], list[Task]]


class Inputs:
    """A run's training and held-out tasks, and digests of its data and of the user's code.

    Making it reads and checks the data, with the split of the `checkpoint` to resume. `tokenize` then makes the tasks.
    `rewards` are as they are called on this data.
    A training row with images has only an outline in `tasks`, and `source` gives its whole task.
    """

    prompts: Prompts
    source: TaskSource
    held_out_sets: dict[str, list[Task]]  # by name, which is `UNNAMED` for a single set without one
    _split_from: Checkpoint | None  # until its place in the data has been checked

    def __init__(
        self,
        config: RunConfig,
        rewards: Sequence[Reward],
        episodes: AgentPlan,
        train_rows: Any,
        eval_rows: Any,
        checkpoint: Checkpoint | None,
        can_see: Callable[[], bool],
    ) -> None:
        self._can_see = can_see
        self._config = config
        self._train_rows = train_rows
        self._eval_rows = eval_rows
        self.rewards = list(rewards)
        self._episodes = episodes
        self._wanted = [*wanted_columns(rewards), *episodes.columns_wanted]
        self._read(checkpoint)
        self._warn_of_earlier_training()
        # After `_read`, which imports the generator and so makes its neighbours importable.
        self._code = digests_of_code(rewards, [*episodes.code_sources, config.curriculum.generator])

    @property
    def contents(self) -> dict[str, str]:
        """Describes what the settings only name: the data and the user's code. A resume reports changes."""
        return self._code | self._data

    @property
    def held_out(self) -> list[Task]:
        """The tasks of all the held-out sets."""
        return [task for tasks in self.held_out_sets.values() for task in tasks]

    @property
    def has_images(self) -> bool:
        """Whether any row has images. Where the data has no end, its first rows decide."""
        return any(table.pictures for table in self.prompts.tables)

    def keep_images_unshown(self, saved_data: dict[str, Any]) -> bool:
        """A run that showed its model no column goes on so. Returns whether the rows were read again for that."""
        would_show = any(table.image_columns for table in self.prompts.tables) and self._can_see()
        if saved_data.get("image_columns") or not self._config.data.has_default_image_columns or not would_show:
            return False
        self._config.data.image_columns = []
        self._read(self._read_with)
        say("This run has not shown its model the images in its columns, so it goes on with data.image_columns [].")
        return True

    def tokenize(self, make_tasks: MakeTasks, make_outlines: MakeTasks) -> None:
        """`make_outlines` is as `make_tasks`, but reads no image, and gives such a prompt's length alone."""
        self._make_outlines = make_outlines
        self._make_tasks = make_tasks
        self.remake_tasks()

    def remake_tasks(self) -> None:
        """Makes the tasks and their source, from the rows and settings as they now are."""
        training = self.prompts.tables[0]
        self.tasks = self._make_outlines(training)
        self.held_out_sets = {name: self._make_tasks(table) for name, table in self.prompts.held_out.items()}
        self._order = self.prompts.source(self.tasks, self._make_tasks)
        self.source = self._order
        if training.pictures and not self.prompts.is_endless:
            self.source = OutlinedTasks(self._order, training, self._make_tasks)
        keys = self.prompts.split.keys(training)
        self._task_keys = np.array([(task.prompt_id, keys[task.prompt_id]) for task in self.tasks], np.int64)
        if self._split_from:  # so that a place that does not fit is refused before the weights load
            self.source.load_state_dict(self.scheduler_state(self._split_from)["source"])
            self._split_from = None

    def longest_prompt(self, limit: int | None) -> int:
        """In tokens. Where the data has no end, later prompts may be as long as `limit`."""
        if self.prompts.is_endless and limit:
            return limit
        return max(len(task.prompt_ids) for task in (*self.tasks, *self.held_out))

    def sets_of(self, rows: Any) -> dict[str, list[Task]]:
        """The tasks of what `evaluate` is given, by set. `data.eval_size` bounds only a stream.

        As in transformers, a string picks one of the run's sets, whose metrics then come without its name.
        """
        if isinstance(rows, str):
            if not rows or rows not in self.held_out_sets:
                known = ", ".join(self.held_out_sets) or "none"
                raise UserError(f"The run has no held-out set named {rows!r:.80}. Its named sets: {known}.")
            return {UNNAMED: self.held_out_sets[rows]}
        tables: dict[str, Table] = {}
        for name, own in named_sets(rows).items():
            size = None if hasattr(own, "__len__") else self._config.data.eval_size or None
            data = self._config.data.model_copy(update={"eval_size": size})
            tables |= open_held_out(data, self._wanted, {name: own} if name else own, Split())
        for table in tables.values():
            self._episodes.check_columns(self.rewards, table)
        return {name: self._make_tasks(table) for name, table in tables.items()}

    def facts(self) -> dict[str, Any]:
        """The numbers of prompts, for run.json."""
        rows = sum(len(table.rows) for table in self.prompts.tables)
        named = {name: len(tasks) for name, tasks in self.held_out_sets.items() if name}
        return {
            "train_prompts": None if self.prompts.is_endless else len(self.tasks),
            "eval_prompts": len(self.held_out),
            **({"eval_sets": named} if named else {}),
            "prompts_too_long": rows - len(self.tasks) - len(self.held_out),
        }

    def state_dict(self) -> dict[str, Any]:
        return {"contents": self.contents, "split": self.prompts.split.state_dict(), "tasks": self._task_keys}

    def follow(self, checkpoint: Checkpoint) -> None:
        """Takes the split of a checkpoint that was not known at first. That may make new tasks and a new source."""
        saved = flatten(checkpoint.state.get("inputs", {}).get("split", {}))
        ours = flatten(self.prompts.split.state_dict())
        has_its_split = all(np.array_equal(saved.get(key, ()), ours.get(key, ())) for key in saved | ours)
        if checkpoint.path != self._followed and not has_its_split:
            self._read(checkpoint)
            self.remake_tasks()

    def contents_of(self, checkpoint: Checkpoint) -> dict[str, str]:
        """The `contents` that a checkpoint was made with. One of format 2 knows only how many prompts there were."""
        if "inputs" in checkpoint.state:
            return checkpoint.state["inputs"]["contents"]
        size = checkpoint.state["scheduler"]["source"].get("size", len(self.tasks))
        return {} if size == len(self.tasks) else {"the training data": f"{size} rows"}

    def scheduler_state(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """The saved scheduler, with its place in the data and waiting groups carried over to the present inputs."""
        state = checkpoint.state["scheduler"]
        moves = self._moves(checkpoint)
        gone = list(moves.values()).count(None)
        if gone > len(moves) / 2:  # far more likely the wrong file, or one cut short, than an edit
            raise UserError(
                f"The checkpoint was made with {len(moves)} training prompts, and {gone} of them are gone. "
                "Use the run's data. To train on other data, start a new run from its model."
            )
        has_moved = bool(moves) and list(moves.items()) != [(task.prompt_id, task.prompt_id) for task in self.tasks]
        if has_moved:
            assert isinstance(self._order, ShuffledTasks)
            state = state | {"source": self._order.carried_over(state["source"], moves)}
        if has_moved or self._scores_differently(checkpoint):
            state = with_rewards_dropped(state, moves)
        return state

    def _scores_differently(self, checkpoint: Checkpoint) -> bool:
        settings = self._config.model_dump(mode="json", include={"rewards", "reward_weights"})
        has_other_settings = any(checkpoint.state["config"][name] != value for name, value in settings.items())
        return has_other_settings or self.contents_of(checkpoint) not in ({}, self.contents)

    def _read(self, checkpoint: Checkpoint | None) -> None:
        episodes = self._episodes
        if checkpoint:
            split = self._split_of(checkpoint)
        else:
            split = Split(episodes.columns_wanted, self._can_see, episodes.kind_column)
        self._split_from = checkpoint
        self._followed = checkpoint and checkpoint.path
        self._read_with = checkpoint and _without_tensors(checkpoint)
        self.prompts = Prompts(self._config, self._wanted, self._train_rows, self._eval_rows, split)
        training = self.prompts.tables[0]
        self.rewards = episodes.rewards_for(self.rewards, training)
        for table in self.prompts.tables:
            episodes.check_columns(self.rewards, table)
        check_image_columns(self.prompts.tables, self._config.data)
        held_out = [
            f"{name}: {self._described(table)}" if name else self._described(table)
            for name, table in self.prompts.held_out.items()
        ]
        self._data = {
            "the training data": self._described(training),
            "the held-out set": "; ".join(held_out) or "no rows",
        }

    def _warn_of_earlier_training(self) -> None:
        """The model may come from a run of ours, such as a warm start on the same data with nothing held out."""
        model = self._config.model
        if not model:
            return
        for name, table in self.prompts.held_out.items():
            count = count_trained_on(model, table, self._episodes.columns_wanted)
            if count:
                warn(
                    f"{count} of the {len(table.rows)} {name or 'held-out'} prompts are in the data that {model} was "
                    "trained on, so their scores may be too high. Hold the same prompts out of both runs."
                )

    def _split_of(self, checkpoint: Checkpoint) -> Split:
        if "inputs" not in checkpoint.state:
            run = checkpoint.path.parent.parent
            return read_split(run, checkpoint.state["config"]["data"], self._episodes.columns_wanted, self._config.data)
        split = Split(self._episodes.columns_wanted, kind_column=self._episodes.kind_column)
        split.load_state_dict(checkpoint.state["inputs"]["split"])
        return split

    def _described(self, table: Table) -> str:
        pictures = [key for number in table.rows for key in self.prompts.split.picture_keys(table, number)]
        digest = digest_of([*table.rows.values(), *pictures])[:8]
        if not self.prompts.is_endless or table is not self.prompts.tables[0]:
            return f"{len(table.rows)} rows, {digest}"
        file = Path(self._config.data.path or "").expanduser()
        return f"first rows {digest}" + (f", {file.stat().st_size} bytes" if file.is_file() else "")

    def _moves(self, checkpoint: Checkpoint) -> Moves:
        """Each saved prompt's present id. It is empty for data with no end, or if the saved rows are not known."""
        size = checkpoint.state["scheduler"]["source"].get("size")
        if self.prompts.is_endless or size is None:
            return {}
        if "inputs" in checkpoint.state:
            return _matched(checkpoint.state["inputs"]["tasks"].tolist(), self._task_keys.tolist())
        if self.prompts.split.rows_may_be_appended and not self.prompts.tables[0].parts:
            return {task.prompt_id: task.prompt_id for task in self.tasks[:size]}
        return {}


def _without_tensors(checkpoint: Checkpoint) -> Checkpoint:
    """Its tensors would keep its files mapped, and so on the disk, after it is pruned."""
    state = {key: value for key, value in checkpoint.state.items() if key not in ("learner", "model")}
    return Checkpoint(checkpoint.step, checkpoint.path, state)


def _matched(before: list[list[int]], now: list[list[int]]) -> Moves:
    """Each list has prompt ids with their keys. A prompt that is gone, with a new one in its row, was reworded."""
    ids_of: dict[int, deque[int]] = defaultdict(deque)
    for prompt_id, key in now:
        ids_of[key].append(prompt_id)
    moves = {prompt_id: ids_of[key].popleft() if ids_of[key] else None for prompt_id, key in before}
    new = {prompt_id for ids in ids_of.values() for prompt_id in ids}
    return {old: old if moved is None and old in new else moved for old, moved in moves.items()}
