"""`GRPOTrainer`: a run from Python, which is also what the commands call."""

import uuid
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from transformers import TrainerState

from grpo.curriculum import config as curriculum
from grpo.models.saving import save_pretrained
from grpo.rewards.config import RewardConfig
from grpo.runtime.config import check_unchanged, validate
from grpo.runtime.console import say
from grpo.runtime.errors import UserError
from grpo.runtime.files import written_aside
from grpo.runtime.run_folder import RunFolder
from grpo.runtime.tracking import tracking
from grpo.trainer.assembly import Assembly, Given
from grpo.trainer.callbacks import Callbacks
from grpo.trainer.config import GRPOConfig
from grpo.trainer.loop import Loop

# With one of these changed, a checkpoint's weights or its place in the data would mean something else.
_FIXED_ON_RESUME = ("model", "seed", "loading.", "lora.", "data.shuffle_dataset", "rollout.group_size")


class GRPOTrainer:
    """Checks the settings, data and rewards, then loads the model. An argument replaces its setting in `args`.

    Under a launcher every rank makes one and calls its methods. Rewards and callbacks run on rank 0 alone.

    Args:
        model: A Hub id, a folder, a PEFT adapter's folder, or a loaded model.
        reward_funcs: One reward or a list: functions, or what the `rewards` setting takes.
        args: The settings. The trainer keeps its own copy, as `args`.
        train_dataset: A `datasets.Dataset` or a list of dicts.
        eval_dataset: The same, held out.
        processing_class: A tokenizer to use instead of the model's.
        callbacks: Transformers' `TrainerCallback`s.
        peft_config: An adapter to add and train, for more control than `args.lora` gives.
        tools: Functions that the policy may call.
        env_factory: Makes a text environment from a scenario and a seed.
    """

    def __init__(
        self,
        model: Any = None,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        callbacks: Sequence[Any] | None = None,
        peft_config: Any = None,
        *,
        tools: Sequence[Any] | None = None,
        env_factory: Any = None,
    ) -> None:
        if not isinstance(args, GRPOConfig | None):
            raise UserError(f"args must be a grpo.GRPOConfig, not {type(args).__module__}.{type(args).__name__}.")
        self.args = config = validate(GRPOConfig, args.model_dump(warnings=False) if args else {})
        if model is not None:
            config.model = str(model) if isinstance(model, str | Path) else model.config.name_or_path
        rewards = config.rewards if reward_funcs is None else _as_rewards(reward_funcs)
        # A config that named only some of the rewards would repeat a different run.
        config.rewards = [] if any(map(callable, rewards)) else rewards
        self._folder = RunFolder(config.output_dir)
        model = config.model if model is None else model
        given = Given(model, rewards, train_dataset, eval_dataset, processing_class, peft_config, tools, env_factory)
        assembly = Assembly(config, given, self._check_folder)
        self._ranks, self._layout = assembly.ranks, assembly.learner.layout
        self.model, self.processing_class = self._layout.policy.model, assembly.tokenizer
        self.state = TrainerState(max_steps=config.max_steps, is_world_process_zero=not self._ranks.rank)
        if not self._ranks.rank:
            self._parts = assembly.parts()
        context = {"model": self.model, "processing_class": self.processing_class, "optimizer": self._layout.optimizer}
        self._callbacks = Callbacks(callbacks or [], config, self.state, **context)
        self._has_trained = False

    def train(self) -> None:
        """Trains up to `max_steps` and writes `final/`.

        On Ctrl-C or SIGTERM it saves the last whole step and raises KeyboardInterrupt. Called again, it goes on.
        """
        self.state.global_step = self._ranks.lead(self._train)

    def save_model(self, path: str | Path | None = None) -> None:
        """Writes a plain Hugging Face model or PEFT adapter, with its tokenizer; by default to the run's `final/`."""
        if self._layout.zero_stage:
            self._ranks.lead(lambda: self._save_model(path))
        elif not self._ranks.rank:
            self._save_model(path)

    def _train(self) -> int:
        config, folder = self.args, self._folder
        with folder.locked():
            folder.check(config.resume or self._has_trained)
            self._has_trained = True
            self.state.max_steps = config.max_steps
            self._restore()
            settings = config.model_dump(mode="json")
            run_id = folder.facts()["run_id"] if self.state.global_step else uuid.uuid4().hex[:12]
            folder.describe(settings, {"run_id": run_id, **self._parts.facts})
            with tracking(
                config.report_to, folder.path, run_id, config.run_name or folder.path.name, settings
            ) as track:
                Loop(self._parts, folder, self._callbacks, track).run(finish=self._finish)
        say(f"The trained model is in {folder.final}.")
        return self.state.global_step

    def _save_model(self, path: str | Path | None) -> None:
        with nullcontext(Path(path).expanduser()) if path is not None else written_aside(self._folder.final) as folder:
            save_pretrained(self._layout.model_to_save(), self.processing_class, folder)

    def _finish(self) -> None:
        self.save_model()
        self._callbacks.fire("on_train_end")

    def _check_folder(self) -> dict[str, Any] | None:
        """Returns the saved place in the data, which can be checked once the data is read."""
        self._folder.check(self.args.resume)
        checkpoints = self._folder.checkpoints
        if not (steps := checkpoints.steps()):
            return None
        if steps[-1] > self.args.max_steps:
            raise UserError(
                f"max_steps = {self.args.max_steps}, but {self._folder.path} is already at step {steps[-1]}."
            )
        saved = checkpoints.load(steps[-1])
        check_unchanged(saved["config"], self.args, (*_FIXED_ON_RESUME, *curriculum.FIXED_ON_RESUME))
        return saved["scheduler"]["source"]

    def _restore(self) -> None:
        state, checkpoints = self.state, self._folder.checkpoints
        if (steps := checkpoints.steps()) and steps[-1] > state.global_step:
            saved = checkpoints.load(steps[-1])
            self._parts.scheduler.load_state_dict(saved["scheduler"])
            self._parts.learner.load_state_dict(saved["learner"])
            state.global_step, state.epoch = steps[-1], self._parts.source.epoch
            say(f"Resuming from {checkpoints.path(steps[-1])}.")
        state.log_history = self._folder.rewind(state.global_step or -1)


def _as_rewards(given: Any) -> list[Any]:
    items = given if isinstance(given, list | tuple) else [given]
    return [item if callable(item) else validate(RewardConfig, item) for item in items]
