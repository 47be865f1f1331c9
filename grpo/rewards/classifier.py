"""A Hugging Face sequence classifier as a reward: what it reads, and which of its outputs is the score."""

import asyncio
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from typing import Any

import torch

from grpo.models.classifier import Classifier, Encoding, inspect_classifier
from grpo.models.hardware import best_precision
from grpo.records import Prompt
from grpo.rewards.classifier_inputs import ClassifierInputs
from grpo.rewards.config import ClassifierConfig
from grpo.rewards.service import Arguments, Outcome, Service
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError, brief


class ClassifierReward(Service):
    is_batched = True

    def __init__(self, config: ClassifierConfig, precision: str) -> None:
        """`precision` is the command's."""
        assert config.model
        self._config, self._precision = config, config.precision or precision
        self._source = inspect_classifier(config.model)
        self.model_name = self._source.name
        self._tokenizer = tokenizer = self._source.tokenizer
        tokenizer.truncation_side = config.truncation_side or tokenizer.truncation_side
        self._label = _label_index(config, self._source.config.id2label)
        if config.input == "chat" and not tokenizer.chat_template:
            raise UserError(f"{config.model} has no chat template. Set its `input` to pair, joined or response.")
        natural = "chat" if tokenizer.chat_template else "pair" if tokenizer.sep_token else "joined"
        self._input = natural if config.input == "auto" else config.input
        _parse_device(config.device)

    def open(self, name: str) -> None:
        config, device = self._config, _parse_device(self._config.device)
        try:
            torch.empty(1, device=device)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise UserError(f"The reward {name} cannot run on {config.device}. {brief(error)}") from None
        precision: Any = best_precision(device) if self._precision == "auto" else self._precision
        self._name, self._model = name, Classifier(self._source, device, precision, config.tokens_per_batch)
        self._limit, self._has_cut = config.max_length or self._model.limit, False
        self._inputs = ClassifierInputs(self._tokenizer, self._input, self._limit)
        if not self._model.is_batched:
            warn(f"Padding changes the scores of {name}, so it reads one text at a time, which is exact and slower.")
        self._thread = ThreadPoolExecutor(1, "grpo-classifier")

    async def score(self, groups: Sequence[Arguments]) -> list[Outcome]:
        return await asyncio.wrap_future(self._thread.submit(self._score, groups))

    def close(self) -> None:
        self._model.close()
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _score(self, groups: Sequence[Arguments]) -> list[Outcome]:
        read = [list(map(self._read, group["prompts"], group["completions"])) for group in groups]
        encodings = [found for group in read for found, _ in group if isinstance(found, Encoding)]
        logits = iter(self._model.logits(encodings))
        outcomes = []
        for group in read:
            results = [next(logits) if isinstance(found, Encoding) else found for found, _ in group]
            cut = [was_cut for _, was_cut in group]
            outcomes.append(
                Outcome(
                    scores=[math.nan if isinstance(one, Exception) else self._value(one) for one in results],
                    metrics=[(f"rewards/{self._name}/truncated", fmean(cut))],
                    extras={f"{self._name}/truncated": cut},
                    failure=next((brief(one) for one in results if isinstance(one, Exception)), None),
                )
            )
        return outcomes

    def _read(self, prompt: Prompt, completion: Prompt) -> tuple[Encoding | Exception, bool]:
        """The tokens, or why there are none; and whether they were cut."""
        try:
            encoding, is_cut = self._inputs.encode(prompt, completion)
        except Exception as error:  # a template can raise anything
            return error, False
        if is_cut and not self._has_cut:
            self._has_cut = True
            warn(f"The reward {self._name} reads only {self._limit} tokens of a text. Those that it cuts are counted.")
        if not encoding.ids:
            return ValueError("the text has no tokens"), False
        return encoding, is_cut

    def _value(self, logits: torch.Tensor) -> float:
        if self._config.output == "logit":
            return logits[self._label].item()
        are_apart = len(logits) == 1 or self._source.config.problem_type == "multi_label_classification"
        return (logits.double().sigmoid() if are_apart else logits.double().softmax(0))[self._label].item()


def _label_index(config: ClassifierConfig, labels: dict[int, str]) -> int:
    if config.label is None and len(labels) == 1:
        return 0
    wanted = str(config.label).strip().casefold()
    named = [index for index, name in labels.items() if str(name).casefold() == wanted]
    if config.label is not None and (found := named or [index for index in labels if str(index) == wanted]):
        return found[0]
    problem = "several labels" if config.label is None else f"no label {config.label!r}"
    raise UserError(
        f"{config.model} has {problem}. Name the one to score in classifier.label: "
        f"{', '.join(map(str, labels.values())):.500}."
    )


def _parse_device(name: str) -> torch.device:
    try:
        return torch.device(name.lower() if name.lower() != "auto" else "cuda" if torch.cuda.is_available() else "cpu")
    except RuntimeError:
        raise UserError(f"classifier.device = {name!r} is not a device, such as cpu or cuda:1.") from None
