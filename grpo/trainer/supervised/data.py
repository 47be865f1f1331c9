"""Reads a run's examples once, and decides which are trained on and which are held out."""

from array import array

import numpy as np

from grpo.data.config import UNNAMED
from grpo.data.digests import digest_of, prompt_key
from grpo.data.held_out import Split
from grpo.data.sources import has_splits
from grpo.runtime.console import say, warn
from grpo.runtime.errors import UserError
from grpo.runtime.numbers import counted
from grpo.trainer.supervised.config import SupervisedDataConfig
from grpo.trainer.supervised.objective import Objective, TrainingExample
from grpo.trainer.supervised.store import Examples, ExampleStore


class SupervisedData:
    """A run's training examples and held-out sets. No held-out prompt is trained on, unless all of them are held out.

    Attributes:
        longest: The most tokens in a sample.
        too_long: How many examples were left out for their length.
        contents: Describes the examples, so that a resume can tell whether they have changed.
    """

    def __init__(self, config: SupervisedDataConfig, objective: Objective) -> None:
        assert config.path
        self._config = config
        self._objective = objective
        self._limit = min(filter(None, (config.max_length, objective.max_length)), default=None)
        self._store = ExampleStore()
        self.longest = 0
        self.too_long = 0

        given = self._read(config.path, config.split)
        self.held_out = self._held_out_sets(given)
        self.training = self._without_held_out(given)
        held_out = [f"{name}: {_described(one)}" if name else _described(one) for name, one in self.held_out.items()]
        self.contents = {
            "the training data": _described(self.training),
            "the held-out set": "; ".join(held_out) or "no examples",
        }

    def split(self) -> Split:
        """The record of the prompts that are trained on, by which later stages tell that they measure on them."""
        split = Split()
        split.trained = set(self.training.keys.tolist())
        return split

    def _read(self, path: str, split: str) -> Examples:
        first = len(self._store)
        keys = array("q")
        too_long = 0
        for example in self._objective.read(path, split):
            length = max(len(sample.ids) for sample in example.samples)
            if self._limit and length > self._limit:
                too_long += 1
                continue
            self.longest = max(self.longest, length)
            self._store.append(example)
            keys.append(_key(example))
        self.too_long += too_long
        cause = f"longer than {self._limit} tokens (data.max_length, or the model's context)"
        if not keys:
            raise UserError(f"Every example of {path} is {cause}." if too_long else f"{path} has no examples.")
        if too_long:
            warn(f"Left out {too_long} of the {too_long + len(keys)} examples of {path}, as {cause}.")
        return Examples(self._store, np.arange(first, len(self._store)), np.array(keys))

    def _held_out_sets(self, given: Examples) -> dict[str, Examples]:
        config = self._config
        size = config.eval_size
        if size == 0:
            return {}
        if config.eval_split and not config.eval_path and not has_splits(config.path):
            raise UserError(
                "data.eval_split needs a Hub data set or a folder. Use data.eval_path or data.eval_size instead."
            )
        if config.held_out_sources:
            sets = {name: self._read(path, split) for name, (path, split) in config.held_out_sources.items()}
            return {name: _of_lowest_keys(examples, size) if size else examples for name, examples in sets.items()}
        prompts = len(np.unique(given.keys))
        size = size or config.default_eval_size(prompts)
        if size >= prompts:
            raise UserError(
                f"data.eval_size = {size} leaves nothing to train on: {config.path} has "
                f"{counted(prompts, 'different prompt')}, and no example of a held-out prompt is trained on."
            )
        return {UNNAMED: _of_lowest_keys(given, size)} if size else {}

    def _without_held_out(self, given: Examples) -> Examples:
        if not self.held_out:
            return given
        is_held_out = np.isin(given.keys, np.concatenate([examples.keys for examples in self.held_out.values()]))
        if is_held_out.all():
            warn(f"Every prompt of {self._config.path} is held out too, so the held-out scores are of trained prompts.")
            return given
        if self._config.held_out_sources and is_held_out.any():
            say(f"Left out {counted(is_held_out.sum(), 'example')} of {self._config.path} with a held-out prompt.")
        return given.select(~is_held_out)


def _key(example: TrainingExample) -> int:
    """The hash of its prompt, as `grpo train` takes it. An example with no prompt is known by what it teaches."""
    return prompt_key(example.prompt or _taught(example))


def _of_lowest_keys(examples: Examples, prompts: int) -> Examples:
    """The examples of that many prompts. The seed plays no part, and `grpo train` picks the same prompts."""
    return examples.select(np.isin(examples.keys, np.unique(examples.keys)[:prompts]))


def _described(examples: Examples) -> str:
    digest = digest_of(zip(map(int, examples.keys), map(_taught, examples), strict=True))
    return f"{counted(len(examples), 'example')}, {digest[:8]}"


def _taught(example: TrainingExample) -> str:
    """A digest of what is learned from it. The other tokens are left out, since a chat template may add the date."""
    trained = [sample.ids[sample.loss_mask].tolist() for sample in example.samples]
    return digest_of([trained, example.details])
