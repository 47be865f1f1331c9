"""`OffPolicyRunner`: SAC behind the interface of rsl_rl's runner."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from grpo.control.config import RunnerConfig
from grpo.control.export import export_onnx
from grpo.control.metrics import show
from grpo.control.model_files import ModelFiles, read_model_file, write_model_file
from grpo.control.policy import SACPolicy
from grpo.control.training import SACTraining, share_of
from grpo.runtime.config import validate
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError
from grpo.runtime.files import clear_leftovers
from grpo.runtime.launch import join_plain_ranks
from grpo.runtime.progress import StepBar, times_due
from grpo.runtime.run import Row, Run, new_run_id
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
        config = validate(RunnerConfig, {key: train_cfg[key] for key in train_cfg if key in known})
        self._config = config
        self._folder = None if log_dir is None else RunFolder(log_dir)
        self._loggers = [config.logger] if config.logger and self._folder else []
        check_installed(self._loggers, "logger")
        self._ranks, own_device = join_plain_ranks(torch.device(device))
        unused = [key for key in train_cfg if key not in known]
        if unused and not self._ranks.rank:  # not an error: rsl_rl's configs also hold what the user's script reads
            warn(f"train_cfg: ignoring {', '.join(unused)}. The runner reads {', '.join(known)}.")

        self._training = SACTraining(env, config, own_device, self._ranks, _EPISODES_AVERAGED)
        self.env = env
        self.alg = self._training.learner
        self._obs_groups = [config.obs_groups.policy, config.obs_groups.critic or config.obs_groups.policy]
        self._run_id = new_run_id()
        self._files_written: list[Path] = []
        self._rows_tracked: list[Row] = []
        self._is_resuming = False  # from a `load` of one of log_dir's files until the next `learn`

    @property
    def current_learning_iteration(self) -> int:
        """The number of iterations that are done."""
        return self._training.iteration

    @current_learning_iteration.setter
    def current_learning_iteration(self, iteration: int) -> None:
        self._training.iteration = iteration
        self._training.source.discard()

    def learn(self, num_learning_iterations: int, init_at_random_ep_len: bool = False) -> None:
        """Runs that many more iterations. At a signal or an error it saves the last whole one, and then raises."""
        self._ranks.lead(lambda: self._learn(num_learning_iterations, init_at_random_ep_len))

    def save(self, path: str | Path) -> None:
        """Writes all that a resume needs, with every rank's replay buffer."""
        file = Path(path).expanduser()
        self._ranks.lead(lambda: write_model_file(file, self._training.state_dict() | self._labels()))

    def load(self, path: str | Path, load_optimizer: bool = True) -> dict[str, Any]:
        """Restores the weights, the replay buffer and the iteration, and returns what the file holds."""
        file = Path(path).expanduser()
        state = read_model_file(file)
        if state["obs_groups"] != self._obs_groups:
            raise UserError(
                f"{path} was trained on the groups {state['obs_groups']}, and obs_groups are {self._obs_groups}."
            )
        self._training.load_state_dict(share_of(state, self._ranks.rank), load_optimizer)
        self._files_written = []
        # A file from another folder starts a new run, which must not log into the old one.
        self._is_resuming = self._folder is not None and file.resolve().parent == self._folder.path.resolve()
        if self._is_resuming:
            self._run_id = state["run_id"]
        return state

    def get_inference_policy(self, device: str | None = None) -> SACPolicy:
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
        self._training.source.close()

    def _learn(self, iterations: int, at_random_lengths: bool) -> None:
        """The loop, on rank 0: collect, learn, log, save."""
        config = self._config
        training = self._training
        last_iteration = training.iteration + iterations
        last_step = training.step + iterations * training.steps_per_iteration

        with self._open_run(iterations) as run, StepBar(training.step, last_step) as bar, run.training():
            with run.interruptible():
                training.begin(at_random_lengths)
            while training.iteration < last_iteration:
                with run.interruptible():
                    training.collect()
                with run.updating():
                    training.learn()

                if training.iteration % config.log_interval == 0 or training.iteration == last_iteration:
                    row = training.take_metrics() | training.log_choices(self._folder)
                    show(bar, row)
                    run.log(row)
                if config.save_interval and training.iteration % config.save_interval == 0:
                    run.save()

    @contextmanager
    def _open_run(self, iterations: int) -> Iterator[Run]:
        """A `Run` in `log_dir`, which as rsl_rl's holds only logs and `model_N.pt` files."""
        folder = self._folder
        training = self._training
        if folder is None:
            with Run(training, folder=None) as run:
                yield run
            return

        files = ModelFiles(folder, training, self._labels(), self._files_written)
        with Run(training, folder, checkpoints=files, how_to_resume="Go on with load() and learn().") as run:
            clear_leftovers(folder.path, "model_*.pt")
            saves = times_due(self._config.save_interval, training.iteration, training.iteration + iterations)
            disk_use = training.disk_use(iterations, saves, checkpoints_held=len(self._files_written))
            disk_use.check(folder.path, interval_setting="save_interval")
            if self._is_resuming:
                self._rows_tracked = [_by_iteration(row) for row in folder.rewind(training.step)]
                self._is_resuming = False
            run.track(self._logger(folder.path))
            yield run

    @contextmanager
    def _logger(self, log_dir: Path) -> Iterator[Callable[[Row], None]]:
        """The tracker that `logger` names. As in rsl_rl, it plots against the iteration."""
        settings = self._config.model_dump(mode="json")
        with tracking(self._loggers, log_dir, self._run_id, log_dir.name, settings, self._rows_tracked) as send:

            def send_by_iteration(row: Row) -> None:
                self._rows_tracked.append(_by_iteration(row))
                send(self._rows_tracked[-1])

            yield send_by_iteration

    def _labels(self) -> dict[str, Any]:
        """What a file holds beside the state."""
        return {"run_id": self._run_id, "obs_groups": self._obs_groups}


def _by_iteration(row: Row) -> Row:
    """A row of metrics as rsl_rl gives it to a tracker."""
    return row | {"step": row["iteration"], "Perf/total_steps": row["step"]}
