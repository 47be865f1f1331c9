"""Takes a run's first steps and throws them away, to show what the model sees and what the whole run will cost."""

import math
import resource
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from time import perf_counter
from typing import Any

import PIL.Image
import psutil
import torch
from rich.filesize import decimal

from grpo.buffer.branches import forks, whole_ids
from grpo.records import Group, TokenSequence
from grpo.runtime.console import say, warn
from grpo.runtime.disk import nearest_existing
from grpo.runtime.interrupts import Interrupts
from grpo.runtime.numbers import significant
from grpo.runtime.progress import times_due
from grpo.trainer import hub
from grpo.trainer.logs import batch_metrics
from grpo.trainer.rollouts import RolloutClient, running_rollouts
from grpo.trainer.trainer import CommandTrainer

_STEPS = 2  # the first also starts the reward workers, and does not yet hold Adam's state


class DryRun(CommandTrainer):
    """`grpo train --dry_run`. It is made as the command's trainer is, and so checked in the same way."""

    def rehearse(self) -> None:
        self._ranks.lead(self._rehearse)

    def _rehearse(self) -> None:
        servers = self._plan.engine.vllm
        if servers and servers.memory:
            say("\nThe plan for the GPU's memory", "bold")
            say(servers.memory.table())
        interrupts = Interrupts()
        if self.args.push_to_hub:
            hub.check_login(self.hub_model_id)
        disk = nearest_existing(self._folder.path)  # the run's own, which vLLM servers and Ray workers may need to see
        with (
            interrupts.caught(),
            tempfile.TemporaryDirectory(prefix=".dry-run-", dir=disk) as scratch,
            running_rollouts(self._state, Path(scratch)) as rollouts,
            interrupts.allowed(),
        ):
            rollouts.deliver_weights()
            failures = Counter[str]()
            for _ in range(min(_STEPS, self.args.max_steps)):
                groups, seconds = self._timed_step(rollouts)
                logged = rollouts.snapshot_step().logged
                for reward in self._plan.rewards:
                    failures[reward.name] += int(logged.get(f"rewards/{reward.name}/failures", 0))
            for name, count in failures.items():
                if count:
                    warn(f"The reward {name} failed on {count} responses.")
            lines = [self._time(seconds, self._timed_evaluation(rollouts)), self._memory()]
        saved_steps = self._folder.checkpoints.steps()
        disk_use = self._state.disk_use(max(saved_steps, default=0), len(saved_steps))
        lines.append(f"Disk: {disk_use}, without the logs; {decimal(shutil.disk_usage(disk).free)} are free.")
        say("\nEstimates", "bold")
        timed = _what_was_timed(groups, self.args.rollout.max_completion_length, bool(self._plan.teacher))
        say("\n".join([*lines, timed]))
        disk_use.check(self._folder.path)
        say(f"\nThe dry run is over. Nothing was saved in {self._folder.path}.")

    def _timed_step(self, rollouts: RolloutClient) -> tuple[list[Group], float]:
        state = self._state
        began = perf_counter()
        groups = self._plan.estimate_advantages(rollouts.next_batch())
        if state.step == 0:
            _show(max(groups, key=lambda group: any(group.advantages)), self._learner.tokenizer)
        learned = state.algorithm.learn(groups, state.step)
        if state.step == 0 and state.algorithm.teacher:
            say(f"\nThe KL from the student to the teacher is {_number(learned['teacher/kl'])} a token.")
        state.progress.global_step += 1
        return groups, perf_counter() - began

    def _timed_evaluation(self, rollouts: RolloutClient) -> float:
        """Seconds for all the held-out sets, each from as many responses as a step has."""
        rollout = self.args.rollout
        seconds = 0.0
        for tasks in self._plan.inputs.held_out_sets.values():
            tried = tasks[: math.ceil(rollout.prompts_per_step * rollout.group_size / rollout.num_generations_eval)]
            rollouts.deliver_weights()
            began = perf_counter()
            rollouts.evaluate(tried)
            seconds += (perf_counter() - began) * len(tasks) / len(tried)
        return seconds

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
        device = self._learner.sharding.policy.device
        children = 0
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                children += child.memory_info().rss
        line = "Memory of rank 0" if self._ranks.count > 1 else "Memory"
        line += f": {decimal(own)} at its peak"
        if children:
            line += f", and {decimal(children)} in child processes"
        line += f"; the machine has {decimal(psutil.virtual_memory().total)}."
        if device.type == "cuda":
            peak = torch.cuda.max_memory_reserved(device)
            _, total = torch.cuda.mem_get_info(device)
            line += f" On the learner's GPU, {decimal(peak)} of {decimal(total)}."
        return line


def _show(group: Group, tokenizer: Any) -> None:
    """Prints a group from its ids, which are what the model reads and writes."""
    text = partial(_text, tokenizer)
    lead = next(one for one in group.trajectories if one.reward is not None).sequences[0]
    say(f"\nPrompt {group.prompt_id} as the model sees it, in {len(lead.prompt_ids)} tokens", "bold")
    prompt = text(lead, 0, len(lead.prompt_ids))
    say(f"{prompt}[the response starts here]")
    say("\nIts group", "bold")
    for trajectory in group.trajectories:
        scores = ", ".join(f"{name} {_number(score)}" for name, score in trajectory.scores.items())
        ending = ", cut off" if trajectory.finish_reason == "length" else ""
        figures = f"reward {_number(trajectory.reward)} ({scores}), advantage {_number(trajectory.advantage)}"
        length = f"{len(trajectory.completion_ids)} tokens{ending}"
        say(f"{figures}, {length}" if trajectory.scores else length, "dim")
        first, *later = trajectory.sequences
        own_prompt = text(first, 0, len(first.prompt_ids))
        if own_prompt != prompt:
            say(f"  its own prompt: {own_prompt!r}", "dim")
        say(f"  {text(first, len(first.prompt_ids))!r}")
        for number, (branch, fork) in enumerate(zip(later, forks(trajectory.sequences), strict=True), 1):
            rest = text(branch, fork.shared, len(branch.prompt_ids))
            say(f"  branch {number} reads {fork.shared} tokens of sequence {fork.parent}, then {rest!r}", "dim")
            say(f"  {text(branch, len(branch.prompt_ids))!r}")


def _text(tokenizer: Any, sequence: TokenSequence, start: int, stop: int | None = None) -> str:
    """A stretch of a sequence's prompt and ids, with a note in place of each image's placeholders."""
    ids = whole_ids(sequence)[:stop].tolist()
    decode = partial(tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False)
    shown = ""
    for number, image in enumerate(sequence.images, 1):
        if start <= image.places[-1] < len(ids):
            width, height = PIL.Image.open(BytesIO(image.data)).size
            shown += decode(ids[start : image.places[0]])
            shown += f"[image {number}: {width} x {height} pixels, {len(image.places)} tokens]"
            start = image.places[-1] + 1
    return f"{shown}{decode(ids[start:])}"


def _what_was_timed(groups: Sequence[Group], max_length: int, has_teacher: bool) -> str:
    metrics = batch_metrics(groups, 0)
    lengths = (
        f"In the step that was timed, responses had {metrics['completions/mean_length']:.0f} tokens of a possible "
        f"{max_length}, {metrics['completions/clipped_ratio']:.0%} were cut off"
    )
    if has_teacher:  # every response then gets a pass
        return f"{lengths}. Longer responses take more time and memory."
    return (
        f"{lengths}, and {1 - metrics['frac_reward_zero_std']:.0%} of groups had rewards that differ. "
        "Longer responses, and more such groups, take more time and memory."
    )


def _number(value: float | None) -> str:
    return "none" if value is None else significant(value, 3)
