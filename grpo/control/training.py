"""SAC joined to its environments on every rank: what the loops of `grpo sac` and of the runner drive."""

import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping, Sequence, Set
from itertools import zip_longest
from typing import Any

import torch

from grpo.control import devices
from grpo.control.collectors import Collectors
from grpo.control.defaults import random_steps
from grpo.control.envs import LocalEnvs, StepSource
from grpo.control.metrics import EpisodeTotals, Meter, episode_means, means
from grpo.control.runner_config import RunnerConfig
from grpo.control.sac import PARTS, SAC
from grpo.curriculum.stream import choice_metrics
from grpo.runtime.disk import DiskUse, checkpoints_added
from grpo.runtime.errors import RunError, UserError
from grpo.runtime.files import check_format
from grpo.runtime.ranks import Ranks
from grpo.runtime.run_folder import RunFolder
from grpo.runtime.seeds import derive_seed

FORMAT_VERSION = 2  # 1 always held the replay buffers


class SACTraining:
    """The learner, its source of steps and their counts. It is the `TrainingState` of a SAC run.

    Every rank makes one, and rank 0 drives them all. An iteration is `collect`, which changes nothing lasting, and then
    `learn`. The policy's version is `iteration`, and `step` counts the transitions of all ranks.

    On a GPU, once updates have begun, the host does not wait inside an iteration. So NaN from an environment and a
    diverged learner, which otherwise stop the run at once, are there found by `take_metrics`.

    Args:
        env: An rsl_rl `VecEnv`. With collectors, a function that makes one from a collector's number.
        config: The settings.
        device: The learner's.
        ranks: The ranks that learn together.
        episodes_averaged: The return that is reported is the mean of this many last episodes.
    """

    def __init__(
        self, env: Any, config: RunnerConfig, device: torch.device, ranks: Ranks, episodes_averaged: int
    ) -> None:
        if config.collectors.count and ranks.count > 1:
            raise UserError("Collectors feed one learner. Start one rank, or leave collectors.count at 0.")
        curriculum_seed = derive_seed(torch.initial_seed(), "curriculum", ranks.rank)
        self.source: StepSource
        if config.collectors.count:
            self.source = Collectors(env, config, curriculum_seed)
        else:
            self.source = LocalEnvs(env, config, device, curriculum_seed)
        spec = self.source.spec
        env_counts = ranks.all_gather(spec.num_envs)
        if len(set(env_counts)) > 1:
            raise UserError(f"Every rank needs as many environments, to update in step. They have {env_counts}.")

        place = {"global_rank": ranks.rank, "local_rank": ranks.rank % ranks.local_count, "world_size": ranks.count}
        options = config.algorithm.model_dump() | spec.bounds
        options["random_steps"] = random_steps(config.algorithm, spec.num_envs, spec.time_limit)
        try:
            self.learner = SAC(
                spec.actor_obs_dim, spec.critic_obs_dim, spec.n_act, spec.num_envs, device, place, **options
            )
        except BaseException:
            self.source.close()
            raise
        self.learner.broadcast_parameters()

        self.iteration = 0
        self.step = 0
        self.steps_per_iteration = sum(env_counts)
        self.checkpoints_to_keep = config.save_total_limit
        self._ranks = ranks
        self._meter = Meter(spec.num_envs, episodes_averaged, device)
        self._checks_each_iteration = not devices.runs_ahead(device)
        self._last_episodes: deque[EpisodeTotals] = deque(maxlen=episodes_averaged)
        ranks.serve(self)
        ranks.serve(self._meter)

    def begin(self, at_random_lengths: bool = False) -> None:
        """Readies the environments, which their owner may have reset or stepped since the last iteration."""
        self._ranks.call(self._begin_on_rank, at_random_lengths)

    def collect(self) -> None:
        """Steps every environment once."""
        self._call_on_ranks(self._collect_on_rank)

    def learn(self) -> None:
        """Stores the step that was collected, and updates the networks."""
        self._ranks.call(self._learn_on_rank)

    def take_metrics(self) -> dict[str, Any]:
        """A row about all ranks and all iterations since the last row."""
        self._call_on_ranks(self._check_on_rank)
        windows = self._gather(self._meter.take)
        for episodes in zip_longest(*(window.episodes for window in windows)):  # the ranks take turns
            self._last_episodes.extend(episode for episode in episodes if episode)
        row = {"step": self.step, "iteration": self.iteration, **means(windows), **episode_means(self._last_episodes)}
        seconds = row["Perf/collection_time"] + row["Perf/learning_time"]
        row["Perf/total_fps"] = self.steps_per_iteration / seconds
        row["staleness/max"] = max(window.staleness for window in windows)
        return row | self.source.metrics()

    def log_choices(self, folder: RunFolder | None) -> dict[str, float]:
        """Writes the curriculum's episodes since the last call, and returns their metrics. Call it before a save."""
        outcomes = [outcome for of_rank in self._gather(self._meter.take_outcomes) for outcome in of_rank]
        if folder:
            folder.append_choices(self.step, outcomes)
        return choice_metrics(outcomes)

    def disk_use(self, iterations: int, saves: int, checkpoints_held: int, replays_held: int, replays: int) -> DiskUse:
        """The room that more iterations need. The buffers are on disk `replays` times, and once more during a save."""
        count = checkpoints_added(saves, self.checkpoints_to_keep, checkpoints_held)
        written = min(saves, replays + 1)
        added = sum(self.learner.replay_bytes(iterations - age * iterations // saves) for age in range(written))
        freed = max(0, replays_held + written - (replays + 1)) * self.learner.replay_bytes(0)
        return DiskUse(count, self.learner.saved_bytes(), replay_bytes=added - freed)

    def is_reachable(self) -> bool:
        """Each rank holds a replay buffer of its own, so a save needs them all."""
        return not self._ranks.is_broken

    def is_finite(self) -> bool:
        return self.learner.has_finite_weights()

    def state_dict(self, with_replay: bool = True) -> dict[str, Any]:
        """The learner's state, with every rank's curriculum and by default its replay buffer."""
        of_ranks = self._ranks.each(self._state_of_rank, [with_replay] * self._ranks.count)
        return {
            "format_version": FORMAT_VERSION,
            "iter": self.iteration,
            "steps": self.step,
            "algorithm": self.learner.state_dict(with_replay),
            "other_replays": [state["replay"] for state in of_ranks[1:]],
            "curricula": [curriculum for state in of_ranks for curriculum in state["curricula"]],
        }

    def load_state_dict(self, state: Mapping[str, Any], parts: Set[str] = PARTS, strict: bool = True) -> None:
        """Loads this rank alone, from its `share_of` a state. `parts` and `strict` are as the learner takes them."""
        self.learner.load_state_dict(state["algorithm"], parts=parts, strict=strict)
        self.source.discard()
        if "iteration" in parts:
            self.iteration = state["iter"]
            self.step = state["steps"]
            self.source.load_curriculum(state["curricula"], self._ranks.rank)

    def _begin_on_rank(self, at_random_lengths: bool) -> None:
        self.source.begin(at_random_lengths)
        self.learner.cut_episodes()
        self.learner.train()

    def _collect_on_rank(self) -> Exception | None:
        began = time.perf_counter()
        failure = self._any_ranks_failure(self._collect_here)
        self._collection_time = time.perf_counter() - began
        return failure

    def _collect_here(self) -> None:
        self._collected = self.source.collect(self.learner, self.iteration)
        if self._checks_each_iteration or not self.learner.is_updating:  # the first update needs usable steps
            self.source.check()

    def _check_on_rank(self) -> Exception | None:
        began = time.perf_counter()
        # The learner first, since its NaN actions would spoil the environments too.
        failure = self._any_ranks_failure(self.learner.check) or self._any_ranks_failure(self.source.check)
        self._meter.count_wait(time.perf_counter() - began)
        return failure

    def _any_ranks_failure(self, work: Callable[[], object]) -> Exception | None:
        """Does the work, and returns any rank's error. Raised here, it would end the rank with its buffer unsaved."""
        own_failure = None
        own_report = None
        try:
            work()
        except Exception as error:
            own_failure = error
            own_report = f"Rank {self._ranks.rank} failed.\n{traceback.format_exc().rstrip()}"
        reports = [report for report in self._ranks.all_gather(own_report) if report]
        if not reports:
            return None
        return own_failure or RunError(reports[0])

    def _call_on_ranks(self, method: Callable[[], Exception | None]) -> None:
        failure = self._ranks.call(method)
        if failure:
            raise failure

    def _learn_on_rank(self) -> None:
        began = time.perf_counter()
        collected = self._collected
        if collected.new_envs:
            self.learner.cut_episodes()
        self.learner.store_transition(**collected.transitions, is_checked=True)
        losses = self.learner.start_update()
        if self._checks_each_iteration:
            self.learner.check()
        times = {"collection_time": self._collection_time, "learning_time": time.perf_counter() - began}
        self._meter.count(collected, self.iteration, losses, times)
        self.iteration += 1
        self.step += self.steps_per_iteration

    def _state_of_rank(self, with_replay: bool) -> dict[str, Any]:
        """What only this rank holds. Rank 0's buffer is saved with the learner."""
        replay = self.learner.state_dict()["replay"] if with_replay and self._ranks.rank else None
        return {"replay": replay, "curricula": self.source.curriculum_states()}

    def _gather(self, method: Callable[[None], Any]) -> list[Any]:
        """The method's result on each rank."""
        return self._ranks.each(method, [None] * self._ranks.count)


def share_of(state: Mapping[str, Any], rank: int) -> dict[str, Any]:
    """The state with only that rank's replay buffer. With more ranks than were saved, the buffers repeat."""
    check_format("The checkpoint", state["format_version"], FORMAT_VERSION)
    replays = replays_of(state)
    return with_replays(state, [replays[rank % len(replays)]] if replays else [])


def replays_of(state: Mapping[str, Any]) -> list[Any]:
    """Each rank's replay buffer, or none if the state was saved without them."""
    first = state["algorithm"]["replay"]
    return [] if first is None else [first, *state["other_replays"]]


def with_replays(state: Mapping[str, Any], replays: Sequence[Any]) -> dict[str, Any]:
    """The state with these replay buffers in place of its own."""
    algorithm = state["algorithm"] | {"replay": replays[0] if replays else None}
    return {**state, "algorithm": algorithm, "other_replays": list(replays[1:])}
