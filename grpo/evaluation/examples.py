"""What a reward is measured on: preference data, a run's groups, or groups that a policy has yet to write."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from grpo.data.config import DataConfig, EvalDataConfig, PreferenceConfig
from grpo.data.messages import image_parts
from grpo.data.pictures import as_written, with_digests
from grpo.data.preferences import Example, read_preferences
from grpo.data.rows import BadRow, Row
from grpo.data.saved_splits import has_split, is_within, read_split
from grpo.data.splits import open_table_to_measure
from grpo.data.tables import Table, sample
from grpo.envs.config import EpisodesConfig
from grpo.evaluation.config import EvalRewardConfig
from grpo.evaluation.digests import digest, digest_of_model
from grpo.evaluation.folder import RESPONSES, EvaluationFolder
from grpo.evaluation.runs import open_prompts, run_of
from grpo.evaluation.sampling import Subject, can_see, read_groups
from grpo.models.tokenizer import load_tokenizer
from grpo.records import Image, Prompt
from grpo.rewards.functions import Reward, wanted_columns
from grpo.rewards.images import prompt_with_images
from grpo.rewards.text import as_messages, as_text
from grpo.rollout.agents.plan import AgentPlan
from grpo.runtime.config import read_yaml, validate
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError
from grpo.runtime.response_rows import completion_ids_of, digests_of, task_of
from grpo.runtime.run_folder import RunFolder

_KEYS_OF_A_RESPONSE = {"prompt_id", "prompt", "completion", "completion_ids"}
_ONLY_FOR_PROMPTS = ("mixture", "streaming", "prompt_template", "chat_template", "chat_template_kwargs", "prefill")


@dataclass(frozen=True)
class StoredGroup(Example):
    """A logged group, with the rest of what its rewards were called with."""

    prompts: Sequence[Prompt] = ()  # each response's own, with those of the row's images that it had
    string_prompt: str | None = None
    extras: Sequence[Row] = ()
    images: Sequence[Image] = ()  # the row's


class Examples:
    """What a reward is measured on, made and checked before any weights load. Each pass gives the same examples."""

    name: str
    count: int
    columns: Collection[str]
    prompt_column = "prompt"
    has_images = False
    digests: dict[str, str]  # by which a resume tells that they are the same

    def prepare(self, folder: EvaluationFolder) -> None:
        """Runs before the first pass."""

    def __iter__(self) -> Iterator[Example]:
        raise NotImplementedError


def open_examples(config: EvalRewardConfig, rewards: Sequence[Reward], folder: EvaluationFolder) -> Examples:
    wanted = wanted_columns(rewards)
    examples: Examples
    if config.policy:
        examples = _Sampled(config, wanted, folder)
    elif config.rollouts:
        examples = _Logged(config, wanted)
    else:
        examples = _Preferences(config, wanted)
    for reward in rewards:
        reward.check(examples.columns, examples.name, examples.prompt_column)
        if examples.has_images:
            reward.check_takes_images()
        if isinstance(examples, _Preferences) and reward.parameters.get("completion_ids") and not config.tokenizer:
            raise UserError(
                f"The reward {reward.name} reads completion_ids, and preference data has only text. "
                "Give the policy's tokenizer with --tokenizer. For a length baseline, use grpo.rewards:length."
            )
    return examples


class _Preferences(Examples):
    """Rows of preference data, whose responses have a known order."""

    def __init__(self, config: EvalRewardConfig, wanted: Collection[str]) -> None:
        unused = [key for key in _ONLY_FOR_PROMPTS if getattr(config.data, key)]
        if unused:
            raise UserError(
                f"data.{unused[0]} is for the prompts of a `policy`, and does not apply to preference data."
            )
        self._data = config.data
        self._wanted = wanted
        self.name = config.data.to_measure[0]
        self.prompt_column = config.data.prompt_column
        self._blank: Row = {}  # None under every column that any row has
        self.count = 0
        has_order = False
        has_guessed_prompt = False

        def noted(example: Example) -> object:
            nonlocal has_order, has_guessed_prompt
            self.count += 1
            has_order |= len(set(example.truth or [])) > 1
            has_guessed_prompt |= example.is_prompt_guessed
            self._blank |= dict.fromkeys(example.columns)
            return vars(example)

        self.digests = {"the data": digest(map(noted, read_preferences(config.data, wanted)))}
        if not has_order:
            raise UserError(f"No row of {self.name} has a response that is better than another.")
        if has_guessed_prompt:
            warn(f"{self.name} has no prompt column (data.prompt_column), so a prompt is how its responses both begin.")
        self.columns = list(self._blank)
        self._chosen = sample(self.count, config.data.eval_size) if config.data.eval_size else range(self.count)
        self.count = len(self._chosen)
        self._tokenizer = load_tokenizer(config.tokenizer, config.trust_remote_code) if config.tokenizer else None

    def __iter__(self) -> Iterator[Example]:
        for number, example in enumerate(read_preferences(self._data, self._wanted)):
            if number in self._chosen:
                texts = [as_text(completion) for completion in example.completions]
                ids = None
                if self._tokenizer and texts:
                    ids = self._tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
                yield replace(example, columns={**self._blank, **example.columns}, completion_ids=ids)


class _Groups(Examples):
    """Groups from logs of responses. Logs hold no columns or pictures, so each is joined to its row by `prompt_id`."""

    _files: list[Path]
    _table: Table | None
    _data: PreferenceConfig
    _rows_have_moved = False

    def __iter__(self) -> Iterator[StoredGroup]:
        for file in self._files:
            for group in read_groups(file):
                if any(not row.keys() >= _KEYS_OF_A_RESPONSE for row in group):
                    raise UserError(f"{file} is not a log of responses: each has {', '.join(_KEYS_OF_A_RESPONSE)}.")
                scored = [row for row in group if _episode(row).get("end") != "crash"]
                if scored:
                    yield self._example(scored)

    def _example(self, group: list[Row]) -> StoredGroup:
        first = group[0]
        task = task_of(first)
        columns, images = self._columns_and_images({**task, "prompt_id": first["prompt_id"]})
        by_digest = {image.digest: image for image in images}
        subset = columns.get(self._data.subset_column)
        return StoredGroup(
            id=first.get("group_id", first["prompt_id"]),
            subset=None if subset in (None, "") else str(subset),
            form="group",
            prompt=first["prompt"] if _begin_alike(group) else task["prompt"],
            completions=[row["extras"]["messages"] if _episode(row) else row["completion"] for row in group],
            truth=None,
            columns=columns,
            completion_ids=list(map(completion_ids_of, group)),
            prompts=[prompt_with_images(row["prompt"], list(map(by_digest.get, digests_of(row)))) for row in group],
            string_prompt=first.get("string_prompt"),
            extras=list(map(_extras_of_the_rollout, group)),
            images=images,
        )

    def _columns_and_images(self, response: Row) -> tuple[Row, list[Image]]:
        """What a response's rewards got of its row."""
        if not self._table:
            return {}, []
        number = self._row_number(response)
        row = self._table.rows[number]
        images = self._images(number) if "images" in response else []
        if images:
            digests = (image.digest for image in images)
            row = with_digests(row, dict(zip(self._table.pictures[number], digests, strict=True)))
        return {name: as_written(value) for name, value in row.items() if name != "prompt"}, images

    def _row_number(self, response: Row) -> int:
        assert self._table
        number = response["prompt_id"]
        row = self._table.rows.get(number)
        has_its_text = row and is_within(row[self._table.prompt_column], response["prompt"])
        if has_its_text and self._has_the_images(number, response):
            return number
        moved_to = self._moved_row(response) if self._rows_have_moved else None
        if moved_to is None:
            raise UserError(
                f"Row {number + 1} of {self._table.name} is not the prompt that the run had there. "
                "Set data.path to the data as it was."
            )
        return moved_to

    def _moved_row(self, response: Row) -> int | None:
        """The row that has the logged images and ends with one of the logged turns, unless different rows do."""
        assert self._table
        rows = self._table.rows
        for turn in reversed(as_messages(response["prompt"], "user")):
            with_the_text = self._numbers_by_last_turn.get(as_text([turn]), [])
            numbers = [number for number in with_the_text if self._has_the_images(number, response)]
            if numbers:
                return numbers[0] if all(rows[number] == rows[numbers[0]] for number in numbers) else None
        return None

    @cached_property
    def _numbers_by_last_turn(self) -> dict[str, list[int]]:
        assert self._table
        numbers = defaultdict(list)
        for number, row in self._table.rows.items():
            numbers[as_text(as_messages(row[self._table.prompt_column], "user")[-1:])].append(number)
        return numbers

    def _has_the_images(self, number: int, response: Row) -> bool:
        """Whether a row has the pictures that the policy was shown. One question may be asked of many."""
        if "images" not in response:
            return True
        if number not in self._image_digests:
            self._image_digests[number] = [image.digest for image in self._images(number)]
        return bool(self._image_digests[number] == response["images"])

    @cached_property
    def _image_digests(self) -> dict[int, list[str]]:
        """Those of the rows whose pictures have been read, by number."""
        return {}

    def _images(self, number: int) -> list[Image]:
        """A row's pictures. They have no places, which rewards do not read."""
        assert self._table
        try:
            return [Image(picture.load(), np.empty(0, np.int64)) for picture in self._table.pictures.get(number, ())]
        except BadRow as error:
            raise UserError(f"{self._table.place(number)}: {error}.") from None


class _Sampled(_Groups):
    """Groups that a policy writes when `prepare` is called."""

    def __init__(self, config: EvalRewardConfig, wanted: Collection[str], folder: EvaluationFolder) -> None:
        assert config.policy
        self._data = config.data
        self._table = open_prompts(
            config.data, wanted, (), run_of(config.policy), folder, partial(can_see, config.policy, config)
        )
        self._subject = Subject(config.policy, config, config.data, self._table, AgentPlan(EpisodesConfig()))
        self.name = self._table.name
        self.count = len(self._subject.tasks)
        self.columns = self._table.columns
        self.digests = {"the data": digest(self._table.rows.items()), "the policy": digest_of_model(self._subject.name)}
        self.digests["the chat template"] = self._subject.digest_of_template()
        self.digests |= self._subject.digests_of_images()
        self.has_images = self._subject.has_images
        self.prompt_column = self._table.prompt_column

    def prepare(self, folder: EvaluationFolder) -> None:
        self._subject.sample([], folder, RESPONSES)
        self._files = [folder.path / RESPONSES]


class _Logged(_Groups):
    """The groups that a training run or an evaluation logged."""

    def __init__(self, config: EvalRewardConfig, wanted: Collection[str]) -> None:
        run = Path(config.rollouts or "").expanduser()
        if run.name == "rollouts" and not (run / "config.yaml").exists():
            run = run.absolute().parent
        self._files = sorted(run.glob("rollouts/step-*.jsonl")) or list(run.glob(RESPONSES))
        if not self._files:
            raise UserError(f"rollouts: {config.rollouts} is not the folder of a run or evaluation with responses.")
        settings = read_yaml(run / "config.yaml") if (run / "config.yaml").exists() else {}
        theirs = {key: value for key, value in settings.get("data", {}).items() if key in DataConfig.model_fields}
        if (run / "rollouts").is_dir():  # these are training prompts, numbered before any were held out
            theirs |= {"eval_path": None, "eval_split": None, "eval_size": None}
        ours = config.data.model_dump(exclude_defaults=True)
        if ours.keys() & {"path", "mixture"}:  # the data is elsewhere now
            theirs |= {"path": None, "mixture": [], "eval_path": None}
        self._data = validate(PreferenceConfig, theirs | ours)
        size = None
        if self._data.streaming:  # as far as the run came
            prompt_ids = (group[0].get("prompt_id", 0) for file in self._files for group in read_groups(file))
            size = 1 + max(prompt_ids, default=0)
        every_row: EvalDataConfig = self._data.model_copy(update={"eval_size": size})
        has_data = every_row.path or every_row.eval_path or every_row.mixture
        if every_row.prompt_optional and has_split(run):  # such a file's header is known by the episodes' columns
            wanted = [*wanted, *read_split(run, theirs, scene=()).key_columns]
        try:
            self._table = open_table_to_measure(every_row, wanted) if has_data else None
        except UserError as error:
            raise UserError(f"{error} That is the data of {run}; if it is elsewhere, set data.path.") from None
        self.name = self._table.name if self._table else f"{run}, with no data.path,"
        self.columns = self._table.columns if self._table else []
        self.prompt_column = self._data.prompt_column
        changes = RunFolder(run).facts().get("changes", [])
        self._rows_have_moved = any(change["setting"] == "the training data" for change in changes)
        self.count = 0
        lacks_images = False
        for group in self:
            self.count += 1
            parts = [part for prompt in group.prompts for part in image_parts(prompt)]
            self.has_images |= bool(parts)
            lacks_images |= any("image" not in part for part in parts)
        if self.has_images and not self._table:
            warn(f"{run} has no data.path from which to read its images, so no reward is shown them.")
        elif lacks_images:
            warn(f"Some prompts in {run} had images that are not in its data. No reward is shown those.")
        if not self.count:
            raise UserError(f"rollouts: {config.rollouts} holds no responses.")
        if config.data.eval_size:
            raise UserError("data.eval_size does not apply to `rollouts`, which are all measured.")
        episodes = settings.get("episodes", {})
        had_only_tools = episodes.get("tools") and not (episodes.get("env") or episodes.get("environment_factory"))
        if "env_reward" in next(iter(self)).extras[0] and not had_only_tools:
            self.columns = [*self.columns, "env_reward"]
        self.digests = {"the rollouts": digest(map(_as_example, self))}


def _begin_alike(group: list[Row]) -> bool:
    return all(row["prompt"] == group[0]["prompt"] for row in group)


def _episode(response: Row) -> Row:
    """An episode's extras. Nothing for a single turn, even if a reward logged a column of such a name."""
    extras = response.get("extras", {})
    return extras if extras.keys() >= {"messages", "env_reward", "end"} else {}


def _extras_of_the_rollout(response: Row) -> Row:
    """The extras that the agent noted, without those that rewards logged."""
    prefix = response.get("extras", {}).get("completion_prefix")
    return _episode(response) or ({"completion_prefix": prefix} if prefix else {})


def _as_example(group: Example) -> Row:
    return {field.name: getattr(group, field.name) for field in fields(Example)}
