"""What `grpo train-reward` reads and learns: ranked responses, and a Bradley-Terry reward model of them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from grpo.algorithms.bradley_terry import BradleyTerry
from grpo.data.config import PreferenceColumns, PreferenceConfig
from grpo.data.preferences import Example, is_folder_of_subsets, read_preferences
from grpo.data.rows import BadRow, is_blank
from grpo.evaluation.ranking import Ranking
from grpo.learner.learner import Learner
from grpo.models.classifier import input_limit
from grpo.models.classifier_source import check_trainable, inspect_as_classifier
from grpo.records import Prompt, Sample
from grpo.rewards.classifier_inputs import ClassifierInputs, default_input_mode
from grpo.rewards.text import as_text
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError, brief
from grpo.trainer.supervised.objective import TrainingExample
from grpo.trainer.supervised.reward_config import RewardTrainingConfig

_MARGIN = "margin"  # TRL's column
_EXAMPLES_AT_A_TIME = 256  # of an evaluation


@dataclass(frozen=True)
class _Preference:
    """What `Ranking` needs of an example, beside its scores."""

    form: str
    truth: list[float]
    texts: list[str]


class RewardObjective:
    """Each response is read as the `classifier` reward will read it under its default settings, and gets one score."""

    algorithm: ClassVar[str] = "reward"

    def __init__(self, config: RewardTrainingConfig) -> None:
        if not config.model:
            raise UserError("There is no model to train. Set `model` to a Hub id or a folder.")
        self._config = config
        self.model = inspect_as_classifier(config.model, loading=config.loading)
        check_trainable(self.model)
        tokenizer = self.model.tokenizer
        self.max_length = input_limit(self.model.outline(), tokenizer)
        self._inputs = ClassifierInputs(tokenizer, default_input_mode(tokenizer), limit=None)

    def read(self, path: str, split: str) -> Iterator[TrainingExample]:
        """The examples in which a response is better than another. The others are counted and left out."""
        count = 0
        tied = 0
        alike = 0
        has_guessed_prompt = False
        for example in read_preferences(self._preference_config(path, split), wanted=[_MARGIN]):
            count += 1
            has_guessed_prompt |= example.is_prompt_guessed
            if len(set(example.truth or [])) < 2:
                tied += 1
                continue
            try:
                encoded = self._encoded(example)
            except BadRow as error:
                raise UserError(f"{path}, example {count} ({as_text(example.prompt)!r:.60}): {error}.") from None
            alike += len({sample.ids.tobytes() for sample in encoded.samples}) == 1
            yield encoded
        if tied == count:
            raise UserError(f"No row of {path} has a response that is better than another.")
        if tied + alike == count:
            raise UserError(
                f"The model reads the same tokens for all the responses to each prompt of {path}, so it could learn "
                "nothing. See that they differ, and that its chat template shows their role."
            )
        if alike:
            warn(f"{alike:,} of the {count:,} examples in {path} have responses that are all alike, and teach nothing.")
        if tied:
            warn(f"{tied:,} of the {count:,} examples in {path} prefer no response to another, and are left out.")
        if has_guessed_prompt:
            warn(f"{path} has no prompt column (data.prompt_column), so a prompt is how its responses both begin.")

    def batch(self, examples: Sequence[TrainingExample]) -> tuple[list[Sample], Callable[..., Any]]:
        loss = BradleyTerry(1 / len(examples), self._config.center_rewards_coefficient)
        return _samples_of(examples), loss

    def evaluate(self, learner: Learner, examples: Iterable[TrainingExample]) -> dict[str, Any]:
        """`loss` and `margin` as in training, and `grpo eval-reward`'s accuracy and length bias.

        A figure is left out if it is of no pair, as the length bias is where the responses are equally long.
        """
        loss = BradleyTerry(center_rewards_coefficient=self._config.center_rewards_coefficient)
        ranking = Ranking(rewards=[])
        loss_sum = 0.0
        margin_sum = 0.0
        count = 0
        for example, scores in _scored(learner, examples):
            arrays = {name: _array_of(example, name) for name in ("rank", "margin")}
            losses, metrics = loss(scores, **arrays)
            loss_sum += losses.sum().item()
            margin_sum += metrics["margin"].item()
            count += 1
            ranking.add(_row(example), [score if math.isfinite(score) else None for score in scores.tolist()])
        figures = ranking.figures()
        results = {
            "loss": loss_sum / count,
            "accuracy": figures["accuracy"],
            "pairwise_accuracy": figures["pairwise_accuracy"],
            "margin": margin_sum / count,
            **{f"length_bias/{name}": value for name, value in figures["length_bias"].items()},
        }
        return {name: value for name, value in results.items() if value is not None}

    def _preference_config(self, path: str, split: str) -> PreferenceConfig:
        data = self._config.data
        columns = data.model_dump(include={"prompt_column", *PreferenceColumns.model_fields})
        if split == "train" and not data.subset and is_folder_of_subsets(path):
            split = "auto"
        return PreferenceConfig(path=path, split=split, subset=data.subset, **columns)

    def _encoded(self, example: Example) -> TrainingExample:
        assert example.truth
        ranks = np.unique(example.truth, return_inverse=True)[1].tolist()  # fp32 could make two scores one
        margin = _margin_of(example)
        samples = [
            self._sample(example.prompt, completion, {"rank": rank, "margin": margin})
            for completion, rank in zip(example.completions, ranks, strict=True)
        ]
        details = _Preference(example.form, example.truth, texts=list(map(as_text, example.completions)))
        return TrainingExample(tuple(samples), example.prompt, details)

    def _sample(self, prompt: Prompt, completion: Prompt, arrays: dict[str, float]) -> Sample:
        try:
            encoding, _ = self._inputs.encode(prompt, completion)
        except Exception as error:  # a template can raise anything
            raise BadRow(f"the model's chat template or tokenizer refuses it ({brief(error)})") from None
        length = len(encoding.ids)
        return Sample(
            ids=np.array(encoding.ids, np.int32),
            loss_mask=np.arange(length) == length - 1,
            arrays=arrays,
            token_types=np.array(encoding.types, np.int8) if encoding.types else None,
        )


def _margin_of(example: Example) -> float:
    """By how much the better response's score should be higher: the column `margin`, or else 0."""
    cell: Any = example.columns.get(_MARGIN)
    if is_blank(cell):
        return 0.0
    try:
        margin = float(cell)
    except (TypeError, ValueError, OverflowError):
        margin = math.nan
    if not math.isfinite(margin):
        raise BadRow(f"the margin {cell!r:.40} is not a number")
    return margin


def _samples_of(examples: Sequence[TrainingExample]) -> list[Sample]:
    return [replace(sample, example=number) for number, example in enumerate(examples) for sample in example.samples]


def _scored(learner: Learner, examples: Iterable[TrainingExample]) -> Iterator[tuple[TrainingExample, Tensor]]:
    """Each example with the scores of its responses."""
    remaining = iter(examples)
    while chunk := list(islice(remaining, _EXAMPLES_AT_A_TIME)):
        scores = learner.scores(_samples_of(chunk))
        yield from zip(chunk, scores.split([len(example.samples) for example in chunk]), strict=True)


def _array_of(example: TrainingExample, name: str) -> Tensor:
    return torch.tensor([sample.arrays[name] for sample in example.samples])


def _row(example: TrainingExample) -> dict[str, Any]:
    """The example as a row of `grpo eval-reward`'s scores.jsonl."""
    preference: _Preference = example.details
    return {
        "id": None,
        "subset": None,
        "form": preference.form,
        "truth": preference.truth,
        "extras": [],
        "prompt": example.prompt,
        "completions": preference.texts,
    }
