"""A Hugging Face sequence classifier as a reward: what it reads, and which of its outputs is the score."""

import asyncio
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch

from grpo.data.messages import image_parts
from grpo.models.classifier import Classifier, Encoding, inspect_classifier
from grpo.models.hardware import best_precision
from grpo.records import Prompt
from grpo.rewards.classifier_inputs import ClassifierInputs, default_input_mode
from grpo.rewards.config import ClassifierConfig
from grpo.rewards.images import prompt_without_images
from grpo.rewards.service import Arguments, CallOutcome, Service
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError, brief


@dataclass(frozen=True)
class _Input:
    """What the model reads for one response: its tokens, or else why there are none."""

    encoding: Encoding | None = None
    is_truncated: bool = False
    failure: str | None = None


class ClassifierReward(Service):
    """Scores responses with a reward model, on a thread of its own."""

    is_batched = True

    def __init__(self, config: ClassifierConfig, precision: str) -> None:
        """Checks the settings, and loads no weights. `precision` applies unless `config` has its own."""
        assert config.model
        self._config = config
        self._precision = config.precision or precision
        self._source = inspect_classifier(config.model)
        self.model_name = self._source.name
        self.base_name = self._source.adapted.base if self._source.adapted else None
        self._tokenizer = self._source.tokenizer
        if config.truncation_side:
            self._tokenizer.truncation_side = config.truncation_side
        self._label = _label_index(config, self._source.config.id2label)
        self._input_mode = _input_mode(config, self._tokenizer)
        _parse_device(config.device)

    def open(self, name: str) -> None:
        config = self._config
        device = _parse_device(config.device)
        try:
            torch.empty(1, device=device)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise UserError(f"The reward {name} cannot run on {config.device}. {brief(error)}") from None
        self._name = name
        self._model = Classifier(self._source, device, self._precision_on(device), config.tokens_per_batch)
        self._limit = config.max_length or self._model.limit
        self._has_warned_of_truncation = False
        self._inputs = ClassifierInputs(self._tokenizer, self._input_mode, self._limit)
        if not self._model.is_batched:
            warn(f"Padding changes the scores of {name}, so it reads one text at a time, which is exact and slower.")
        self._thread = ThreadPoolExecutor(1, "grpo-classifier")

    async def score(self, groups: Sequence[Arguments]) -> list[CallOutcome]:
        if any(image_parts(prompt) for group in groups for prompt in group["prompts"]):
            self.check_takes_images()
        return await asyncio.wrap_future(self._thread.submit(self._score, groups))

    def bytes_on(self, gpu: torch.device) -> int:
        device = _parse_device(self._config.device)
        if device.type != gpu.type or device.index not in (None, gpu.index or 0):
            return 0
        return self._source.gpu_bytes(self._precision_on(gpu), self._config.tokens_per_batch)

    def check_takes_images(self) -> None:
        if not self._config.ignore_images and self._input_mode != "response":
            raise UserError(
                f"The reward model {self._config.model} reads only text, and the prompts have images. "
                "To have it score them by their text alone, set its ignore_images to true."
            )

    def close(self) -> None:
        self._model.close()
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _precision_on(self, device: torch.device) -> Any:
        return best_precision(device) if self._precision == "auto" else self._precision

    def _score(self, groups: Sequence[Arguments]) -> list[CallOutcome]:
        inputs_by_group = [list(map(self._encode, group["prompts"], group["completions"])) for group in groups]
        encodings = [one.encoding for inputs in inputs_by_group for one in inputs if one.encoding]
        all_logits = iter(self._model.logits(encodings))
        outcomes = []
        for inputs in inputs_by_group:
            scores: list[float | None] = []
            failures = []
            for one in inputs:
                logits = next(all_logits) if one.encoding else None
                if isinstance(logits, torch.Tensor):
                    scores.append(self._score_of(logits))
                else:
                    scores.append(math.nan)
                    failures.append(one.failure if logits is None else brief(logits))
            truncated = [one.is_truncated for one in inputs]
            outcomes.append(
                CallOutcome(
                    scores=scores,
                    metrics=[(f"rewards/{self._name}/truncated", fmean(truncated))],
                    extras={f"{self._name}/truncated": truncated},
                    failure=failures[0] if failures else None,
                )
            )
        return outcomes

    def _encode(self, prompt: Prompt, completion: Prompt) -> _Input:
        try:
            encoding, is_truncated = self._inputs.encode(
                prompt_without_images(prompt), prompt_without_images(completion)
            )
        except Exception as error:  # a template can raise anything
            return _Input(failure=brief(error))
        if is_truncated and not self._has_warned_of_truncation:
            self._has_warned_of_truncation = True
            warn(f"The reward {self._name} reads only {self._limit} tokens of a text. Those that it cuts are counted.")
        if not encoding.ids:
            return _Input(failure=brief(ValueError("the text has no tokens")))
        return _Input(encoding, is_truncated)

    def _score_of(self, logits: torch.Tensor) -> float:
        """The chosen label's logit or probability, from the logits of every label."""
        if self._config.output == "logit":
            return logits[self._label].item()
        are_independent = len(logits) == 1 or self._source.config.problem_type == "multi_label_classification"
        probabilities = logits.double().sigmoid() if are_independent else logits.double().softmax(0)
        return probabilities[self._label].item()


def _input_mode(config: ClassifierConfig, tokenizer: Any) -> str:
    """The setting `classifier.input`, with `auto` decided by what the tokenizer has."""
    if config.input == "chat" and not tokenizer.chat_template:
        raise UserError(f"{config.model} has no chat template. Set its `input` to pair, joined or response.")
    return default_input_mode(tokenizer) if config.input == "auto" else config.input


def _label_index(config: ClassifierConfig, labels: dict[int, str]) -> int:
    """Which of the model's outputs is the score. `config.label` is a name, or else a number."""
    if config.label is None:
        if len(labels) == 1:
            return 0
        problem = "several labels"
    else:
        wanted = str(config.label).strip().casefold()
        by_name = [index for index, name in labels.items() if str(name).casefold() == wanted]
        by_number = [index for index in labels if str(index) == wanted]
        if by_name or by_number:
            return (by_name or by_number)[0]
        problem = f"no label {config.label!r}"
    names = ", ".join(map(str, labels.values()))
    raise UserError(f"{config.model} has {problem}. Name the one to score in classifier.label: {names:.500}.")


def _parse_device(name: str) -> torch.device:
    if name.lower() == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.device(name.lower())
    except RuntimeError:
        raise UserError(f"classifier.device = {name!r} is not a device, such as cpu or cuda:1.") from None
