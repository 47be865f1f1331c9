"""`grpo sac`: trains SAC on a Gymnasium task, with evaluations, in a run folder."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch

from grpo.control import export
from grpo.control.config import GymConfig
from grpo.control.metrics import show
from grpo.control.policy import SACPolicy
from grpo.control.runner_config import RunnerConfig
from grpo.control.tasks import set_tasks
from grpo.control.training import SACTraining, replays_of, share_of, with_replays
from grpo.curriculum import config as curriculum
from grpo.curriculum.space import Space
from grpo.runtime.checkpoint import Checkpoint
from grpo.runtime.config import check_keys_given, check_unchanged
from grpo.runtime.console import say, warn
from grpo.runtime.errors import UserError
from grpo.runtime.extras import require
from grpo.runtime.files import written_aside
from grpo.runtime.launch import join_plain_ranks
from grpo.runtime.progress import StepBar, times_due
from grpo.runtime.ranks import Ranks
from grpo.runtime.run import Row, Run, checkpoint_to_resume
from grpo.runtime.run_folder import RunFolder
from grpo.runtime.seeds import derive_seed
from grpo.runtime.tracking import check_installed
from grpo.runtime.versions import versions

# With one of these changed, the saved weights or transitions would mean something else.
_FIXED_ON_RESUME = ("env", "seed", "algorithm.gamma", "algorithm.action_", "algorithm.normalize_observations")
_REPLAYS_KEPT = 2  # so that a run whose newest checkpoint is damaged goes on whole from the one before
_EPISODES_AVERAGED = 10  # or one for each environment


def train(config: GymConfig) -> None:
    """Makes the environments and the learner, and has rank 0 lead the run. Every rank calls it."""
    require("control", "gymnasium", *export.MODULES)
    check_installed(config.report_to)
    check_keys_given(config)
    from grpo.control.gym_env import GymEnv, evaluate

    torch.set_num_threads(config.cpu_threads)
    wants_gpu = config.device == "cuda" or (config.device == "auto" and torch.cuda.is_available())
    ranks, device = join_plain_ranks(torch.device("cuda" if wants_gpu else "cpu"))
    folder = RunFolder(config.output_dir, "sac")
    first_step = ranks.lead(lambda: _step_of(_checkpoint_to_resume(config, folder)))

    def make_env(number: int, count: int = config.num_envs) -> GymEnv:
        # From the step too, or a resumed run would play its first episodes again.
        return GymEnv(config.env, config.env_kwargs, count, derive_seed(config.seed, "train", number, first_step))

    with ExitStack() as stack:
        held_out = stack.enter_context(closing(make_env(0, count=1 if ranks.rank else config.eval_episodes)))
        if config.curriculum.parameters:
            set_tasks(held_out, range(held_out.num_envs), Space(config.curriculum.parameters).spread(held_out.num_envs))
        evaluate_policy = partial(evaluate, env=held_out, seed=derive_seed(config.seed, "eval"))

        env = make_env if config.collectors.count else stack.enter_context(closing(make_env(ranks.rank)))
        settings = RunnerConfig(
            algorithm=config.algorithm,
            collectors=config.collectors,
            curriculum=config.curriculum,
            save_total_limit=config.save_total_limit,
        )
        all_envs = config.num_envs * ranks.count * max(1, config.collectors.count)
        torch.manual_seed(derive_seed(config.seed, "learner"))
        training = SACTraining(env, settings, device, ranks, episodes_averaged=max(_EPISODES_AVERAGED, all_envs))
        stack.callback(training.source.close)

        facts = {"versions": versions("torch", "gymnasium"), "device": device.type, "world_size": ranks.count}
        ranks.lead(lambda: _Leader(config, folder, training, ranks, evaluate_policy).lead(first_step, facts))


class _Leader:
    """Rank 0's part of the command: it resumes, drives the loop, and exports the policy."""

    def __init__(
        self,
        config: GymConfig,
        folder: RunFolder,
        training: SACTraining,
        ranks: Ranks,
        evaluate: Callable[[SACPolicy], dict[str, float]],
    ) -> None:
        self._config = config
        self._folder = folder
        self._training = training
        self._ranks = ranks
        self._evaluate_policy = evaluate
        self._clock_zero = 0.0  # when training would have begun, had there been no evaluation and no resume

    def lead(self, first_step: int, facts: dict[str, Any]) -> None:
        """Trains from `first_step`, for which the environments were seeded, to the end."""
        config = self._config
        folder = self._folder
        training = self._training
        with Run(training, folder, checkpoints=_Checkpoints(config, folder, training)) as run:
            trained_with = self._resume(run, first_step)
            iterations = max(0, math.ceil((config.total_steps - first_step) / training.steps_per_iteration))
            last_step = first_step + iterations * training.steps_per_iteration
            saves = min(times_due(config.save_steps, first_step, last_step), iterations)
            held = len(folder.checkpoints.steps())
            replays = min(_REPLAYS_KEPT, config.save_total_limit or _REPLAYS_KEPT)
            disk_use = training.disk_use(iterations, saves, held, replays_held=min(held, replays), replays=replays)
            run.start(config, facts, disk_use, trained_with=trained_with)

            self._clock_zero = time.perf_counter() - (run.history[-1]["train_time"] if run.history else 0)
            with StepBar(first_step, last_step, config.eval_steps) as bar, run.training():
                self._train(run, bar)

            with written_aside(folder.final) as draft:
                export.export_onnx(training.learner.get_inference_policy("cpu"), draft / "policy.onnx")
            returns = [row["eval/return"] for row in run.history if "eval/return" in row]
            say(f"The eval return went from {returns[0]:.1f} to {returns[-1]:.1f}. The policy is in {folder.final}.")

    def _train(self, run: Run, bar: StepBar) -> None:
        """The loop: collect, learn, log, evaluate, save."""
        config = self._config
        training = self._training

        # The evaluation before training, or one that a signal cut short.
        if (training.step == 0 or self._is_due(config.eval_steps)) and not run.has_logged("eval/return"):
            row: Row = {"iteration": training.iteration, "train_time": self._train_time()}
            show(bar, run.amend_log(row | self._evaluate(run, bar)))

        with run.interruptible():
            training.begin()
        while training.step < config.total_steps:
            with run.interruptible():
                training.collect()
            with run.updating():
                training.learn()

            if self._is_due(config.logging_steps) or self._is_due(config.eval_steps):
                row = training.take_metrics() | training.log_choices(self._folder) | {"train_time": self._train_time()}
                with run.logging(row):
                    if self._is_due(config.eval_steps):
                        row |= self._evaluate(run, bar)
                show(bar, row)
            if self._is_due(config.save_steps):
                run.save()

    def _is_due(self, interval: int) -> bool:
        """Whether the last iteration passed a multiple of `interval`, or ended the run."""
        step = self._training.step
        has_passed_one = interval > 0 and step % interval < self._training.steps_per_iteration
        return has_passed_one or step >= self._config.total_steps

    def _evaluate(self, run: Run, bar: StepBar) -> dict[str, float]:
        began = time.perf_counter()
        with run.interruptible():
            metrics = self._evaluate_policy(self._training.learner.get_inference_policy("cpu"))
        seconds = time.perf_counter() - began
        self._clock_zero += seconds
        bar.seconds_per_evaluation = seconds
        return metrics

    def _train_time(self) -> float:
        """The seconds of training so far, without evaluation."""
        return time.perf_counter() - self._clock_zero

    def _resume(self, run: Run, first_step: int) -> dict[str, Any]:
        """Loads every rank from the newest checkpoint, if there is one. Returns that checkpoint's settings."""
        checkpoint = _checkpoint_to_resume(self._config, self._folder)
        if _step_of(checkpoint) != first_step:
            raise UserError(f"Another process has just trained in {self._folder.path}.")
        if not checkpoint:
            return {}
        shares = [share_of(checkpoint.state["loop"], rank) for rank in range(self._ranks.count)]
        self._ranks.each(self._training.load_state_dict, shares)
        run.resume_from(checkpoint)
        if not replays_of(checkpoint.state["loop"]):
            warn("That checkpoint has no replay buffer. Its policy collects learning_starts steps before it updates.")
        return checkpoint.state["config"]


class _Checkpoints:
    """A `CheckpointStore`: the folder's checkpoints, each with the settings, and written after the curriculum's log.

    Once a checkpoint is whole, all but the newest `_REPLAYS_KEPT` give up their replay buffers.
    """

    def __init__(self, config: GymConfig, folder: RunFolder, training: SACTraining) -> None:
        self._settings = config.model_dump(mode="json")
        self._folder = folder
        self._training = training

    def covers(self, step: int) -> bool:
        return self._folder.checkpoints.covers(step)

    def save(self, step: int, state: dict[str, Any], keep: int | None = None) -> None:
        self._training.log_choices(self._folder)
        self._folder.checkpoints.save(step, {"config": self._settings, "loop": state}, keep)
        for older in reversed(self._folder.checkpoints.steps()[:-_REPLAYS_KEPT]):  # several, only after a kill
            try:
                smaller = self._without_replays(older)
                if not smaller:
                    return
                self._folder.checkpoints.save(older, smaller)
            except UserError as error:  # it is damaged, or holds a user's file, which is no reason to stop
                warn(f"The checkpoint of step {older} is left as it is. {error}")

    def _without_replays(self, step: int) -> dict[str, Any] | None:
        """That checkpoint's state less its buffers. None if it has none, or is of format 1, which must have them."""
        state = self._folder.checkpoints.load(step)
        if state["loop"]["format_version"] == 1 or not replays_of(state["loop"]):
            return None
        return _unmapped(state | {"loop": with_replays(state["loop"], [])})


def _unmapped(value: Any) -> Any:
    """A state with copies of its tensors, since NFS cannot delete a file that is still mapped."""
    if isinstance(value, dict):
        return {key: _unmapped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_unmapped(item) for item in value]
    return value.clone() if isinstance(value, torch.Tensor) else value


def _checkpoint_to_resume(config: GymConfig, folder: RunFolder) -> Checkpoint | None:
    """The checkpoint to go on from, if there is one. Refuses settings that do not fit it."""
    checkpoint = checkpoint_to_resume(folder, config.resume)
    if checkpoint:
        saved = checkpoint.state["config"]
        if config.total_steps < min(checkpoint.step, saved["total_steps"]):  # the last iteration may end past it
            raise UserError(
                f"total_steps = {config.total_steps}, but {folder.path} is already at step {checkpoint.step}."
            )
        check_unchanged(saved, config, (*_FIXED_ON_RESUME, *curriculum.FIXED_ON_RESUME))
    return checkpoint


def _step_of(checkpoint: Checkpoint | None) -> int:
    return checkpoint.step if checkpoint else 0
