"""`SFTObjective`: what `grpo sft` reads, and what it learns from that."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

from grpo.algorithms.sft import held_out_metrics, sft_loss, weighted_by_token
from grpo.data.best_rollouts import holds_rollouts
from grpo.data.chat_template import set_chat_template
from grpo.data.demonstrations import DemonstrationReader
from grpo.data.prompts import check_escapes
from grpo.data.rows import BadRow
from grpo.learner.learner import Learner
from grpo.models.inspection import inspect_model
from grpo.models.stop_files import declared_stop_ids
from grpo.records import Sample
from grpo.rollout.encoders import encoder_of
from grpo.runtime.errors import UserError
from grpo.trainer.supervised.objective import TrainingExample
from grpo.trainer.supervised.sft_config import SFTConfig
from grpo.trainer.supervised.sft_rollouts import rollout_examples
from grpo.trainer.supervised.sft_samples import SampleMaker


class SFTObjective:
    """Supervised fine-tuning on the assistant's turns, each with its stop token."""

    algorithm: ClassVar[str] = "sft"

    def __init__(self, config: SFTConfig) -> None:
        if config.model is None:
            raise UserError("There is no model to train. Set `model` to a Hub id or a folder.")
        data = config.data
        prompting = data.prompting
        check_escapes(prompting)
        self._data = data
        self._reader = DemonstrationReader(
            data.messages_column, data.prompt_column, data.completion_column, data.prompt_template
        )
        self.model = inspect_model(config.model, loading=config.loading).for_text()
        self.max_length = self.model.context_length
        tokenizer = self.model.tokenizer
        set_chat_template(tokenizer, prompting)
        self._maker = SampleMaker(tokenizer, encoder_of(self.model), declared_stop_ids(self.model), prompting)

    def read(self, path: str, split: str) -> Iterator[TrainingExample]:
        data = self._data
        if holds_rollouts(path):
            if path == data.path and split != data.split:
                raise UserError(f"{path} holds a run's responses, which have no splits. Set data.eval_size instead.")
            yield from rollout_examples(path, data, self.model.tokenizer, self._maker)
            return
        if path == data.path and (data.min_reward is not None or data.best_per_group != 1):
            raise UserError(f"data.min_reward and data.best_per_group are for a run's folder, and {path} is none.")
        for place, demonstration in self._reader.read(path, data.subset, split):
            try:
                samples = self._maker.samples(demonstration)
            except BadRow as error:
                raise UserError(f"{place}: {error}.") from None
            yield TrainingExample(samples, demonstration.task)

    def batch(self, examples: Sequence[TrainingExample]) -> tuple[list[Sample], Callable[..., Any]]:
        return weighted_by_token([sample for example in examples for sample in example.samples]), sft_loss

    def evaluate(self, learner: Learner, examples: Iterable[TrainingExample]) -> dict[str, Any]:
        return held_out_metrics(learner, (sample for example in examples for sample in example.samples))
