"""Takes a run's first steps and throws them away, to show what the model sees and what the whole run will cost."""

import math
import resource
import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from time import perf_counter
from typing import Any

import psutil
import torch
from rich.filesize import decimal

from grpo.buffer import GroupBufferEntry
from grpo.rollout.worker import Rollouts
from grpo.runtime.console import say, warn
from grpo.runtime.disk import nearest_existing
from grpo.runtime.event_loop import BackgroundLoop
from grpo.runtime.interrupts import Interrupts
from grpo.runtime.numbers import significant
from grpo.runtime.progress import times_due
from grpo.runtime.run_folder import RunFolder
from grpo.trainer import hub
from grpo.trainer.logs import batch_metrics
from grpo.trainer.rollouts import measure, running_rollouts, state_for_rewards
from grpo.trainer.trainer import CommandTrainer

_STEPS = 2  # the first also starts the reward workers, and does not yet hold Adam's state


class DryRun(CommandTrainer):
    """Made as the command's trainer is, and so checked in the same way."""

    def rehearse(self) -> None:
        self._ranks.lead(self._rehearse)

    def _rehearse(self) -> None:
        parts = self._parts
        interrupts = Interrupts()
        if self.args.push_to_hub:
            hub.check_login(self.hub_model_id)
        disk = nearest_existing(self._folder.path)  # the run's own, which vLLM servers and Ray workers may need to see
        with (
            interrupts.caught(),
            tempfile.TemporaryDirectory(prefix=".dry-run-", dir=disk) as scratch,
            running_rollouts(parts, RunFolder(scratch)) as (events, worker),
            interrupts.allowed(),
        ):
            events.run(worker.engine.update(0))
            for _ in range(min(_STEPS, self.args.max_steps)):
                groups, seconds = self._timed_step(events, worker)
            for name, count in events.call(lambda: worker.tally.pop("train"))[0].items():
                if count:
                    warn(f"The reward {name} failed on {count} responses.")
            lines = [self._time(seconds, self._timed_evaluation(events, worker)), self._memory()]
        disk_use = self._disk_use(max(self._folder.checkpoints.steps(), default=0))
        lines.append(f"Disk: {disk_use}, without the logs; {decimal(shutil.disk_usage(disk).free)} are free.")
        say("\nEstimates", "bold")
        say("\n".join([*lines, _what_was_timed(groups, self.args.rollout.max_completion_length)]))
        disk_use.check(self._folder.path)
        say(f"\nThe dry run is over. Nothing was saved in {self._folder.path}.")

    def _timed_step(self, events: BackgroundLoop, worker: Rollouts) -> tuple[list[GroupBufferEntry], float]:
        parts, version, began = self._parts, self.state.global_step, perf_counter()
        state, steps_left = state_for_rewards(self.state), self.args.max_steps - version
        groups = events.run(parts.scheduler.next_batch(worker, version, state, steps_left))
        if not version:
            _show(max(groups, key=lambda group: any(group.advantages)), parts.tokenizer)
        parts.learner.step(groups, version)
        self.state.global_step += 1
        return groups, perf_counter() - began

    def _timed_evaluation(self, events: BackgroundLoop, worker: Rollouts) -> float:
        """Seconds for all the held-out set, from as many responses as a step has."""
        rollout, tasks = self.args.rollout, self._parts.held_out
        count = math.ceil(rollout.prompts_per_step * rollout.group_size / rollout.num_generations_eval)
        if not (tried := tasks[:count]):
            return 0.0
        events.run(worker.engine.update(self.state.global_step))
        began = perf_counter()
        measure(self._parts, events, worker, tried, self.state)
        return (perf_counter() - began) * len(tasks) / len(tried)

    def _time(self, step: float, evaluation: float) -> str:
        done = max(self._folder.checkpoints.steps(), default=0)
        steps = self.args.max_steps - done
        evaluations = (not done) + times_due(self.args.eval_steps, done, self.args.max_steps)
        minutes = (steps * step + evaluations * evaluation) / 60
        total = f"{minutes:.1f} minutes" if minutes < 120 else f"{minutes / 60:.1f} hours"
        held_out = f" and {evaluations} evaluations of {evaluation:.1f} s" if evaluation else ""
        return f"Time: {total} for {steps} steps of {step:.1f} s{held_out}, without loading and saving."

    def _memory(self) -> str:
        own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        children, device = 0, self._layout.policy.device
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                children += child.memory_info().rss
        line = f"Memory{' of rank 0' * (self._ranks.count > 1)}: {decimal(own)} at its peak"
        line += f", and {decimal(children)} in child processes" * bool(children)
        line += f"; the machine has {decimal(psutil.virtual_memory().total)}."
        if device.type == "cuda":
            peak, total = torch.cuda.max_memory_reserved(device), torch.cuda.mem_get_info(device)[1]
            line += f" On the learner's GPU, {decimal(peak)} of {decimal(total)}."
        return line


def _show(group: GroupBufferEntry, tokenizer: Any) -> None:
    """From the ids, which are what the model reads and writes."""

    def text(ids: Any) -> str:
        return tokenizer.decode(ids.tolist(), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    ids = group.responses[0].prompt_ids
    say(f"\nPrompt {group.prompt_id} as the model sees it, in {len(ids)} tokens", "bold")
    say(f"{text(ids)}[the response starts here]")
    say("\nIts group", "bold")
    for response, advantage in zip(group.responses, group.advantages, strict=True):
        scores = ", ".join(f"{name} {_number(score)}" for name, score in response.scores.items())
        ending = ", cut off" * (response.finish_reason == "length")
        figures = f"reward {_number(response.reward)} ({scores}), advantage {_number(advantage)}"
        say(f"{figures}, {len(response.ids)} tokens{ending}", "dim")
        say(f"  {text(response.ids)!r}")


def _what_was_timed(groups: Sequence[GroupBufferEntry], max_length: int) -> str:
    metrics = batch_metrics(groups, 0)
    return (
        f"In the step that was timed, responses had {metrics['completions/mean_length']:.0f} tokens of a possible "
        f"{max_length}, {metrics['completions/clipped_ratio']:.0%} were cut off, and "
        f"{1 - metrics['frac_reward_zero_std']:.0%} of groups had rewards that differ. "
        "Longer responses, and more such groups, take more time and memory."
    )


def _number(value: float | None) -> str:
    return "none" if value is None else significant(value, 3)
