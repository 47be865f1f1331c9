"""`OffPolicyRunner`: SAC behind the interface of rsl_rl's runner."""

import pickle
import uuid
import zipfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from grpo.control.config import RunnerConfig
from grpo.control.export import export_onnx
from grpo.control.loop import Loop, share_of
from grpo.control.metrics import show
from grpo.control.policy import Policy
from grpo.runtime.config import validate
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError, brief
from grpo.runtime.files import clear_leftovers, written_aside
from grpo.runtime.launch import join_plain_ranks
from grpo.runtime.progress import StepBar, times_due
from grpo.runtime.run_folder import RunFolder
from grpo.runtime.tracking import check_installed, tracking

_EPISODES_AVERAGED = 100  # as in rsl_rl


class OffPolicyRunner:
    """Under a launcher every rank makes one, with its own environments, and calls its methods. Rank 0 alone writes.

    Args:
        env: An rsl_rl `VecEnv`. With collectors, a function that makes one from a collector's number.
        train_cfg: `algorithm`, `obs_groups`, `save_interval`, `save_total_limit`, `log_interval`, `logger`,
            `collectors` and `curriculum`; see docs/control.md.
        log_dir: Where checkpoints and logs go. With None, nothing is written.
        device: The learner's, which need not be the environment's.
    """

    def __init__(
        self, env: Any, train_cfg: Mapping[str, Any], log_dir: str | Path | None = None, device: str = "cpu"
    ) -> None:
        known = RunnerConfig.model_fields
        self._config = config = validate(RunnerConfig, {key: train_cfg[key] for key in train_cfg if key in known})
        self._folder = None if log_dir is None else RunFolder(log_dir)
        self._loggers = [config.logger] if config.logger and self._folder else []
        check_installed(self._loggers, "logger")
        self._ranks, own_device = join_plain_ranks(torch.device(device))
        # Not an error: rsl_rl's configs also hold what the user's own script reads.
        if (unused := [key for key in train_cfg if key not in known]) and not self._ranks.rank:
            warn(f"train_cfg: ignoring {', '.join(unused)}. The runner reads {', '.join(known)}.")
        self._loop = Loop(env, config, own_device, self._ranks, _EPISODES_AVERAGED)
        self.env, self.alg = env, self._loop.learner
        self._run_id, self._written = uuid.uuid4().hex[:12], list[Path]()
        self._is_resuming = False
        self._history: list[dict[str, Any]] = []  # the rows that the tracker has had
        self._groups = [config.obs_groups.policy, config.obs_groups.critic or config.obs_groups.policy]

    @property
    def current_learning_iteration(self) -> int:
        """The number of iterations that are done."""
        return self._loop.iteration

    @current_learning_iteration.setter
    def current_learning_iteration(self, iteration: int) -> None:
        self._loop.iteration = iteration
        self._loop.source.discard()

    def learn(self, num_learning_iterations: int, init_at_random_ep_len: bool = False) -> None:
        """Runs that many more iterations. At a signal or an error it saves the last whole one, and then raises."""
        self._ranks.lead(lambda: self._learn(num_learning_iterations, init_at_random_ep_len))

    def save(self, path: str | Path) -> None:
        """Writes all that a resume needs, with every rank's replay buffer."""

        def write() -> None:
            with written_aside(Path(path).expanduser()) as draft, draft.open("wb") as file:
                torch.save(self._loop.state_dict() | {"run_id": self._run_id, "obs_groups": self._groups}, file)

        self._ranks.lead(write)

    def load(self, path: str | Path, load_optimizer: bool = True) -> dict[str, Any]:
        """Restores the weights, the replay buffer and the iteration, and returns what the file holds."""
        try:
            _verify(file := Path(path).expanduser())
            state = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise UserError(f"{path} is damaged, or holds objects that are not safe to load.") from None
        except Exception as error:  # a damaged archive can raise any
            raise UserError(f"Cannot read {path}. {brief(error)}") from None
        if not isinstance(state, dict) or "format_version" not in state or "run_id" not in state:
            raise UserError(f"{path} was not written by grpo's OffPolicyRunner.")
        if state.get("obs_groups", self._groups) != self._groups:
            raise UserError(
                f"{path} was trained on the groups {state['obs_groups']}, and obs_groups are {self._groups}."
            )
        self._loop.load_state_dict(share_of(state, self._ranks.rank), load_optimizer)
        self._written = []
        # From another folder it starts a new run, which must not log into the old one.
        self._is_resuming = bool(self._folder and file.resolve().parent == self._folder.path.resolve())
        self._run_id = state["run_id"] if self._is_resuming else self._run_id
        return state

    def get_inference_policy(self, device: str | None = None) -> Policy:
        """A frozen copy of the policy as it is now. It takes a dict of groups, or the actor's groups joined."""
        policy = self.alg.get_inference_policy(device)
        policy.groups = self._config.obs_groups.policy
        return policy

    def export_policy_to_onnx(self, path: str | Path, filename: str = "policy.onnx") -> None:
        """Writes the policy with its normaliser into the folder `path`. Its input is the actor's groups, joined."""
        if not self._ranks.rank:
            export_onnx(self.get_inference_policy("cpu"), Path(path).expanduser() / filename)

    def close(self) -> None:
        """Ends the collectors, if there are any."""
        self._loop.source.close()

    def _learn(self, iterations: int, at_random_lengths: bool) -> None:
        loop, config, folder = self._loop, self._config, self._folder
        last = loop.iteration + iterations

        def after_each() -> None:
            if loop.iteration % config.log_interval == 0 or loop.iteration == last:
                show(bar, row := loop.take_metrics() | loop.log_choices(folder))
                if folder:
                    folder.append_metrics(row)
                    self._history.append(_by_iteration(row))
                    track(self._history[-1])
            if config.save_interval and loop.iteration % config.save_interval == 0 and loop.iteration != last:
                self._save_in_log_dir()

        with ExitStack() as stack:
            if folder:
                stack.enter_context(folder.locked())
                clear_leftovers(folder.path, "model_*.pt")
                saves = times_due(config.save_interval, loop.iteration, last)
                disk_use = loop.disk_use(iterations, saves, config.save_total_limit, len(self._written))
                disk_use.check(folder.path, "save_interval")
                if self._is_resuming:
                    self._history = [_by_iteration(row) for row in folder.rewind(loop.steps)]
                self._is_resuming = False
                settings = config.model_dump(mode="json")
                track = stack.enter_context(
                    tracking(self._loggers, folder.path, self._run_id, folder.path.name, settings, self._history)
                )
            bar = stack.enter_context(StepBar(loop.steps, loop.steps + iterations * loop.steps_per_iteration))
            loop.run(iterations, after_each, self._save_in_log_dir, at_random_lengths)

    def _save_in_log_dir(self) -> None:
        if not self._folder:
            return
        self._loop.log_choices(self._folder)
        self._folder.flush_logs()
        self.save(path := self._folder.path / f"model_{self._loop.iteration}.pt")
        self._written = [*(earlier for earlier in self._written if earlier != path), path]
        while len(self._written) > (self._config.save_total_limit or len(self._written)):
            self._written.pop(0).unlink(missing_ok=True)


def _by_iteration(row: dict[str, Any]) -> dict[str, Any]:
    """A row of metrics as rsl_rl gives it to a tracker."""
    return row | {"step": row["iteration"], "Perf/total_steps": row["step"]}


def _verify(path: Path) -> None:
    """Torch writes a checksum for each part of its archive, unless told not to, and never checks them."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(part.CRC for part in archive.infolist()) and (damaged := archive.testzip()):
                raise ValueError(f"{damaged} in it is damaged")
