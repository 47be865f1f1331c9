"""The off-policy loop, which the runner and `grpo sac` share: step every environment, store, update."""

import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping
from itertools import zip_longest
from typing import Any

import torch

from grpo.control.collectors import Collectors
from grpo.control.config import RunnerConfig
from grpo.control.envs import Envs
from grpo.control.metrics import Meter, episode_means, means
from grpo.control.sac import SAC
from grpo.curriculum.stream import choice_metrics
from grpo.runtime.console import say
from grpo.runtime.disk import DiskUse, checkpoints_added
from grpo.runtime.errors import RunError, UserError
from grpo.runtime.files import check_format
from grpo.runtime.interrupts import Interrupts
from grpo.runtime.ranks import Ranks
from grpo.runtime.run_folder import RunFolder
from grpo.runtime.seeds import derive_seed

FORMAT_VERSION = 1


class Loop:
    """Every rank makes one, and rank 0 drives it. The policy's version is `iteration`.

    Interrupts land only while the environments step, when nothing lasting changes.
    """

    def __init__(self, env: Any, config: RunnerConfig, device: torch.device, ranks: Ranks, episodes: int) -> None:
        """The return that it reports is the mean of the last `episodes`."""
        if config.collectors.count and ranks.count > 1:
            raise UserError("Collectors feed one learner. Start one rank, or leave collectors.count at 0.")
        seed = derive_seed(torch.initial_seed(), "curriculum", ranks.rank)
        self.source = Collectors(env, config, seed) if config.collectors.count else Envs(env, config, device, seed)
        layout, self._ranks = self.source.layout, ranks
        if len(set(counts := ranks.all_gather(layout.num_envs))) > 1:
            raise UserError(f"Every rank needs as many environments, to update in step. They have {counts}.")
        place = {"global_rank": ranks.rank, "local_rank": ranks.rank % ranks.local_count, "world_size": ranks.count}
        options = config.algorithm.model_dump() | layout.options
        try:
            self.learner = SAC(
                layout.actor_obs_dim, layout.critic_obs_dim, layout.n_act, layout.num_envs, device, place, **options
            )
        except BaseException:
            self.source.close()
            raise
        self.learner.broadcast_parameters()
        self.iteration = self.steps = 0
        self.steps_per_iteration = sum(counts)
        self.interrupts = Interrupts()
        self._meter, self._episodes = Meter(layout.num_envs, device), deque[list[float]](maxlen=episodes)
        ranks.serve(self)
        ranks.serve(self._meter)

    def run(
        self, iterations: int, after_each: Callable[[], None], save: Callable[[], None], at_random_lengths: bool = False
    ) -> None:
        """Calls `save` at the end, and at an interrupt or an error that leaves the learner whole."""
        self._ranks.call(self._begin, at_random_lengths)
        with self.interrupts.caught():
            is_whole = True
            try:
                for _ in range(iterations):
                    with self.interrupts.allowed():
                        failure = self._ranks.call(self._collect)
                    if failure:
                        raise failure
                    is_whole = False
                    self._ranks.call(self._learn)
                    is_whole = True
                    after_each()
            except BaseException:
                if is_whole and not self._ranks.is_broken:
                    say(f"Stopping: saving step {self.steps}.")
                    save()
                raise
            save()
            with self.interrupts.allowed():  # one that came since the last step must still reach the caller
                pass

    def disk_use(self, iterations: int, saves: int, limit: int | None, held: int) -> DiskUse:
        """Of that many more iterations. The buffers grow, so the middle one of the checkpoints kept stands for all."""
        count = checkpoints_added(saves, limit, held)
        middle = iterations - iterations * max(count - 1, 0) // (2 * max(saves, 1))
        return DiskUse(count, self.learner.saved_bytes(middle))

    def log_choices(self, folder: RunFolder | None) -> dict[str, float]:
        """Writes the curriculum's episodes since the last call, and returns their metrics. Call it before a save."""
        of_ranks = self._ranks.each(self._meter.take_outcomes, [None] * self._ranks.count)
        outcomes = [outcome for own in of_ranks for outcome in own]
        if folder:
            folder.append_choices(self.steps, outcomes)
        return choice_metrics(outcomes)

    def take_metrics(self) -> dict[str, Any]:
        """A row about all ranks and all iterations since the last one."""
        windows = self._ranks.each(self._meter.take, [None] * self._ranks.count)
        in_turn = zip_longest(*(window.episodes for window in windows))
        self._episodes.extend(episode for episodes in in_turn for episode in episodes if episode)
        row = {"step": self.steps, "iteration": self.iteration, **means(windows), **episode_means(self._episodes)}
        if "Perf/learning_time" in row:
            row["Perf/total_fps"] = self.steps_per_iteration / (row["Perf/collection_time"] + row["Perf/learning_time"])
            row["staleness/max"] = max(window.staleness for window in windows)
        return row

    def state_dict(self) -> dict[str, Any]:
        state = self.learner.state_dict()
        replays, curricula = zip(*self._ranks.each(self._own_state, [None] * self._ranks.count), strict=True)
        return {
            "format_version": FORMAT_VERSION,
            "iter": self.iteration,
            "steps": self.steps,
            "algorithm": state,
            "other_replays": list(replays[1:]),
            "curricula": [one for of_a_rank in curricula for one in of_a_rank],
        }

    def load_state_dict(self, state: Mapping[str, Any], load_optimizer: bool = True) -> None:
        """Takes this rank's share, from `share_of`."""
        self.learner.load_state_dict(state["algorithm"], load_optimizer)
        self.iteration, self.steps = state["iter"], state["steps"]
        self.source.discard()
        self.source.load_curriculum(state.get("curricula", []), self._ranks.rank)

    def _begin(self, at_random_lengths: bool) -> None:
        self.source.begin(at_random_lengths)
        self.learner.cut_episodes()
        self.learner.train()

    def _collect(self) -> Exception | None:
        """Returns any rank's error. Raised here, it would end that rank before its buffer is saved."""
        began = time.perf_counter()
        failure = report = None
        try:
            self._step = self.source.collect(self.learner, self.iteration)
        except Exception as error:
            failure = error
            report = f"Rank {self._ranks.rank} failed.\n{traceback.format_exc().rstrip()}"
        self._collection_time = time.perf_counter() - began
        reports = [RunError(report) for report in self._ranks.all_gather(report) if report]
        return failure or next(iter(reports), None)

    def _learn(self) -> None:
        began = time.perf_counter()
        self.learner.store_transition(**self._step.transitions)
        updated = self.learner.update()
        times = {"collection_time": self._collection_time, "learning_time": time.perf_counter() - began}
        self._meter.count(self._step, self.iteration, updated, times)
        self.iteration, self.steps = self.iteration + 1, self.steps + self.steps_per_iteration

    def _own_state(self, _share: None) -> tuple[dict[str, Any] | None, list[dict[str, Any]]]:
        return self.learner.state_dict()["replay"] if self._ranks.rank else None, self.source.curriculum_states()


def share_of(state: Mapping[str, Any], rank: int) -> dict[str, Any]:
    """The state with only that rank's replay buffer. With more ranks than were saved, the buffers repeat."""
    check_format("The checkpoint", state["format_version"], FORMAT_VERSION)
    replays = [state["algorithm"]["replay"], *state["other_replays"]]
    return {**state, "algorithm": state["algorithm"] | {"replay": replays[rank % len(replays)]}, "other_replays": []}
