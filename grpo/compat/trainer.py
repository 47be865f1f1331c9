"""`GRPOTrainer`: a run from Python, with the arguments and methods of TRL's trainer."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from grpo.compat.config import GRPOConfig
from grpo.compat.table import REASONS
from grpo.compat.translation import quantization_settings
from grpo.compat.trl_config import is_trl_config
from grpo.models.config import LoadingConfig
from grpo.runtime.config import validate
from grpo.runtime.console import say, warn
from grpo.runtime.errors import UserError
from grpo.runtime.files import json_line, write_text
from grpo.trainer.trainer import Given, Trainer

_ONLY_IN_TRL = ("reward_processing_classes", "optimizers", "rollout_func")
_UNSET = (None, (None, None))


class GRPOTrainer(Trainer):
    """Checks the settings, data and rewards, then loads the model. An argument replaces its setting in `args`.

    Under a launcher every rank makes one and calls its methods. Rewards and callbacks run on rank 0 alone.

    Args:
        model: A Hub id, a folder, a PEFT adapter's folder, or a loaded model, with or without an adapter.
        reward_funcs: One reward or a list: functions, or what the `rewards` setting takes.
        args: A `grpo.GRPOConfig` or a `trl.GRPOConfig`. The trainer keeps its own copy, in our form, as `args`.
        train_dataset: A `datasets.Dataset` or `IterableDataset`, or a list of dicts.
        eval_dataset: The same, held out. Or a dict or `DatasetDict` of several, by name.
        processing_class: A tokenizer or a processor, to use instead of the model's.
        callbacks: Transformers' `TrainerCallback`s.
        peft_config: An adapter to add and train, for more control than `args.lora` gives.
        tools: Functions that the policy may call.
        environment_factory: As in TRL: makes an environment whose methods are tools. Or a dict of such factories.
        env_factory: Makes a text environment from a scenario and a seed.
        agent: A function that plays one episode, and calls the policy through an OpenAI client.
        quantization_config: A `BitsAndBytesConfig`, for a model that is not yet loaded.
    """

    def __init__(
        self,
        model: Any = None,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        callbacks: Sequence[Any] | None = None,
        peft_config: Any = None,
        *,
        tools: Sequence[Any] | None = None,
        environment_factory: Any = None,
        env_factory: Any = None,
        agent: Any = None,
        quantization_config: Any = None,
        **lacking: Any,
    ) -> None:
        _refuse_arguments(lacking)
        _note_dropout(peft_config)
        config = _as_config(args)
        names_rewards = isinstance(args, GRPOConfig) and "rewards" in args.model_fields_set
        if (environment_factory is not None or agent is not None) and not names_rewards:
            config.rewards = []  # and not the default, since either may score itself
        if quantization_config is not None:
            loading = config.loading.model_dump() | quantization_settings(quantization_config)
            config.loading = validate(LoadingConfig, loading)
        given = Given(
            model=model,
            rewards=reward_funcs,
            train_rows=train_dataset,
            eval_rows=eval_dataset,
            tokenizer=processing_class,
            peft_config=peft_config,
            tools=tools,
            env_factory=env_factory,
            environment_factory=environment_factory,
            agent=agent,
        )
        super().__init__(config, given, callbacks or [])

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: str | Sequence[str] | None = None
    ) -> None:
        """Writes README.md into the run folder."""
        if not self._ranks.rank:
            self._write_card(self._folder.path, model_name=model_name, dataset_name=dataset_name, tags=tags)

    def log_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        """Prints the metrics."""
        if not self._ranks.rank:
            say(f"{split} metrics:")
            for name, value in metrics.items():
                say(f"  {name} = {value}")

    def save_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        """Writes the metrics to `SPLIT_results.json` in the run folder."""
        if not self._ranks.rank:
            write_text(self._folder.path / f"{split}_results.json", [json_line(metrics)])

    def save_state(self) -> None:
        """Writes `state` to `trainer_state.json` in the run folder."""
        if not self._ranks.rank:
            write_text(self._folder.path / "trainer_state.json", [json.dumps(vars(self.state), indent=2)])

    def end(self) -> None:
        """Destroys the ranks' process group. TRL's scripts call it last, on every rank."""
        self.accelerator.end_training()


def _refuse_arguments(lacking: Mapping[str, Any]) -> None:
    """An argument that only TRL's trainer has is accepted at its default."""
    for name, value in lacking.items():
        if name not in _ONLY_IN_TRL or value not in _UNSET:
            raise UserError(f"GRPOTrainer has no argument {name}. See docs/trl.md.")


def _note_dropout(peft_config: Any) -> None:
    """TRL's `get_peft_config` asks for dropout by default."""
    if getattr(peft_config, "lora_dropout", 0) and os.environ.get("RANK", "0") == "0":
        warn(f"peft_config: lora_dropout has no effect; {REASONS['lora_dropout']}.")


def _as_config(args: Any) -> GRPOConfig:
    """A config that the trainer may change, from whatever was passed as `args`."""
    if args is None:
        return GRPOConfig()
    if isinstance(args, GRPOConfig):
        return args.checked_copy()
    if is_trl_config(args):
        return GRPOConfig.from_trl(args)
    kind = type(args)
    raise UserError(
        f"args must be a grpo.GRPOConfig or a trl.GRPOConfig, not {kind.__module__}.{kind.__name__}. "
        "GRPOConfig.from_trl takes TRL's settings as keywords."
    )
