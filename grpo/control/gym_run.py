"""`grpo sac`: the loop on a Gymnasium task, with evaluations, in a run folder."""

import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch

from grpo.control import export
from grpo.control.config import GymConfig, RunnerConfig
from grpo.control.loop import Loop, share_of
from grpo.control.metrics import show
from grpo.control.tasks import set_tasks
from grpo.curriculum import config as curriculum
from grpo.curriculum.space import Space
from grpo.runtime.config import check_keys_given, check_unchanged
from grpo.runtime.console import say
from grpo.runtime.errors import UserError
from grpo.runtime.extras import require
from grpo.runtime.files import written_aside
from grpo.runtime.launch import join_plain_ranks
from grpo.runtime.progress import StepBar, times_due
from grpo.runtime.ranks import Ranks
from grpo.runtime.run_folder import RunFolder
from grpo.runtime.seeds import derive_seed
from grpo.runtime.tracking import check_installed, tracking
from grpo.runtime.versions import versions

# With one of these changed, the saved weights or transitions would mean something else.
_FIXED_ON_RESUME = ("env", "seed", "algorithm.gamma", "algorithm.action_", "algorithm.normalize_observations")
_EPISODES_AVERAGED = 10  # or one for each environment


def train(config: GymConfig) -> None:
    """Every rank calls it."""
    require("control", "gymnasium", *export.MODULES)
    check_installed(config.report_to)
    check_keys_given(config)
    from grpo.control.gym_env import GymEnv, evaluate

    torch.set_num_threads(config.cpu_threads)
    wants_gpu = config.device == "cuda" or (config.device == "auto" and torch.cuda.is_available())
    ranks, device = join_plain_ranks(torch.device("cuda" if wants_gpu else "cpu"))
    folder = RunFolder(config.output_dir, "sac")
    start = ranks.lead(partial(_step_to_resume_from, config, folder))

    def make_env(number: int, count: int = config.num_envs) -> GymEnv:
        # From the step too, or a resumed run would play its first episodes again.
        return GymEnv(config.env, config.env_kwargs, count, derive_seed(config.seed, "train", number, start))

    with ExitStack() as stack:
        held_out = stack.enter_context(closing(make_env(0, 1 if ranks.rank else config.eval_episodes)))
        if config.curriculum.parameters:
            set_tasks(held_out, range(held_out.num_envs), Space(config.curriculum.parameters).spread(held_out.num_envs))
        env = make_env if config.collectors.count else stack.enter_context(closing(make_env(ranks.rank)))
        torch.manual_seed(derive_seed(config.seed, "learner"))
        episodes = max(_EPISODES_AVERAGED, config.num_envs * ranks.count * max(1, config.collectors.count))
        settings = RunnerConfig(algorithm=config.algorithm, collectors=config.collectors, curriculum=config.curriculum)
        loop = Loop(env, settings, device, ranks, episodes)
        stack.callback(loop.source.close)
        measure = partial(evaluate, env=held_out, seed=derive_seed(config.seed, "eval"))

        def lead() -> None:
            with folder.locked():
                if _step_to_resume_from(config, folder) != start:
                    raise UserError(f"Another process has just trained in {folder.path}.")
                trained_with = _restore(loop, ranks, folder) if start else {}
                changes = folder.note_changes(start, trained_with, config.model_dump(mode="json"))
                facts = {"device": device.type, "world_size": ranks.count, "changes": changes}
                _Run(config, folder, loop, measure).run(facts)

        ranks.lead(lead)


def _restore(loop: Loop, ranks: Ranks, folder: RunFolder) -> dict[str, Any]:
    """Returns the checkpoint's settings."""
    checkpoint = folder.checkpoints.newest_whole()
    ranks.each(loop.load_state_dict, [share_of(checkpoint.state["loop"], rank) for rank in range(ranks.count)])
    folder.checkpoints.go_on_from(checkpoint.step)
    say(f"Resuming from {checkpoint.path}.")
    return checkpoint.state["config"]


def _step_to_resume_from(config: GymConfig, folder: RunFolder) -> int:
    folder.check(config.resume)
    if not (steps := folder.checkpoints.steps()):
        return 0
    checkpoint = folder.checkpoints.newest_whole()
    saved = checkpoint.state["config"]
    # The last iteration may end past `total_steps`.
    if config.total_steps < min(steps[-1], saved["total_steps"]):
        raise UserError(f"total_steps = {config.total_steps}, but {folder.path} is already at step {steps[-1]}.")
    check_unchanged(saved, config, (*_FIXED_ON_RESUME, *curriculum.FIXED_ON_RESUME))
    return checkpoint.step


class _Run:
    """Rank 0's part: what is logged, evaluated and saved, and when."""

    def __init__(
        self, config: GymConfig, folder: RunFolder, loop: Loop, evaluate: Callable[..., dict[str, float]]
    ) -> None:
        self._config, self._folder, self._loop, self._evaluate = config, folder, loop, evaluate
        self._settings = config.model_dump(mode="json")
        self._iterations = max(0, -((loop.steps - config.total_steps) // loop.steps_per_iteration))
        self._last_step = loop.steps + self._iterations * loop.steps_per_iteration
        self._bar = StepBar(loop.steps, self._last_step, config.eval_steps)

    def run(self, facts: dict[str, Any]) -> None:
        config, folder, loop = self._config, self._folder, self._loop
        saves = min(times_due(config.save_steps, loop.steps, self._last_step), self._iterations)
        held = len(folder.checkpoints.steps())
        loop.disk_use(self._iterations, saves, config.save_total_limit, held).check(folder.path)
        history = folder.rewind(loop.steps or -1)
        self._began = time.perf_counter() - (history[-1]["train_time"] if history else 0)
        run_id = folder.facts()["run_id"] if loop.steps else uuid.uuid4().hex[:12]
        folder.describe(self._settings, {"run_id": run_id, "versions": versions("torch", "gymnasium"), **facts})
        name = config.run_name or folder.path.name
        with tracking(config.report_to, folder.path, run_id, name, self._settings, history) as self._track, self._bar:
            # Before training, or where an interrupt cut an evaluation short.
            if (not loop.steps or self._is_due(config.eval_steps)) and not any(
                row["step"] == loop.steps and "eval/return" in row for row in history
            ):
                self._log(evaluates=True)
            loop.run(self._iterations, self._after_iteration, self._save)
        with written_aside(folder.final) as draft:
            export.export_onnx(loop.learner.get_inference_policy("cpu"), draft / "policy.onnx")
        returns = [row["eval/return"] for row in folder.read_metrics() if "eval/return" in row]
        say(f"The eval return went from {returns[0]:.1f} to {returns[-1]:.1f}. The policy is in {folder.final}.")

    def _after_iteration(self) -> None:
        config = self._config
        if (evaluates := self._is_due(config.eval_steps)) or self._is_due(config.logging_steps):
            self._log(evaluates)
        if self._is_due(config.save_steps):
            self._save()

    def _is_due(self, interval: int) -> bool:
        """Whether the last iteration passed a multiple of `interval`, or ended the run."""
        steps = self._loop.steps
        return steps == self._last_step or (interval > 0 and steps % interval < self._loop.steps_per_iteration)

    def _log(self, evaluates: bool) -> None:
        began = time.perf_counter()
        row = self._loop.take_metrics() | self._loop.log_choices(self._folder) | {"train_time": began - self._began}
        if evaluates:
            with self._loop.interrupts.allowed():
                row |= self._evaluate(self._loop.learner.get_inference_policy("cpu"))
            seconds = time.perf_counter() - began
            self._began += seconds
            self._bar.seconds_per_evaluation = seconds
        self._folder.append_metrics(row)
        self._track(row)
        show(self._bar, row)

    def _save(self) -> None:
        step, checkpoints = self._loop.steps, self._folder.checkpoints
        if step and step not in checkpoints.steps():
            self._loop.log_choices(self._folder)
            state = {"config": self._settings, "loop": self._loop.state_dict()}
            checkpoints.save(step, state, keep=self._config.save_total_limit)
