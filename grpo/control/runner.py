"""`OffPolicyRunner`: SAC behind the interface of rsl_rl's runner."""

from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from grpo.control.export import export_jit, export_onnx
from grpo.control.git_log import log_git_state
from grpo.control.metrics import show
from grpo.control.model_files import (
    ModelFiles,
    check_loadable,
    new_replay_name,
    read_model_file,
    read_replay_file,
    write_model_file,
)
from grpo.control.policy import SACPolicy
from grpo.control.runner_config import LoadConfig, read_train_cfg
from grpo.control.sac import PARTS, SAC
from grpo.control.training import SACTraining, replays_of, share_of, with_replays
from grpo.runtime.config import validate
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError
from grpo.runtime.launch import join_plain_ranks
from grpo.runtime.progress import StepBar, times_due
from grpo.runtime.run import Row, Run, new_run_id
from grpo.runtime.run_folder import RunFolder
from grpo.runtime.tracking import check_installed, tracking

_EPISODES_AVERAGED = 100  # as in rsl_rl


class _DeferredReplay(NamedTuple):
    """A model file that was loaded, whose replay buffer is still to be read."""

    file: Path
    state: dict[str, Any]
    strict: bool


class OffPolicyRunner:
    """Under a launcher every rank makes one, with its own environments, and calls its methods. Rank 0 alone writes.

    Args:
        env: An rsl_rl `VecEnv`. With collectors, a function that makes one from a collector's number.
        train_cfg: `algorithm`, `obs_groups`, `save_interval`, `save_total_limit`, `log_interval`, `logger`,
            `wandb_project`, `collectors` and `curriculum`; see docs/control.md.
        log_dir: Where checkpoints and logs go. With None, nothing is written.
        device: The learner's, which need not be the environment's.
    """

    def __init__(
        self, env: Any, train_cfg: Mapping[str, Any], log_dir: str | Path | None = None, device: str = "cpu"
    ) -> None:
        config, warnings = read_train_cfg(train_cfg)
        self._config = config
        self._folder = None if log_dir is None else RunFolder(log_dir)
        self._loggers = [config.logger] if config.logger and self._folder else []
        check_installed(self._loggers, "logger")
        self._ranks, own_device = join_plain_ranks(torch.device(device))
        for warning in warnings:  # not errors: rsl_rl's configs also hold what the user's script reads
            self._warn(warning)

        self._training = SACTraining(env, config, own_device, self._ranks, _EPISODES_AVERAGED)
        self.env = env
        self.cfg = train_cfg
        self.device = str(own_device)
        spec = self._training.source.spec
        self._obs_groups = spec.obs_groups
        if "critic" in spec.offered_groups and not config.obs_groups.critic and not config.obs_groups.actor:
            self._warn("The critics see the actor's groups. To give them the group `critic`, set obs_groups.critic.")
        self._run_id = new_run_id()
        self._files_written: list[Path] = []
        self._rows_tracked: list[Row] = []
        self._is_resuming = False  # from a `load` of one of log_dir's files until the next `learn`
        self._replay_name = new_replay_name()
        self._deferred_replay: _DeferredReplay | None = None

    @property
    def alg(self) -> SAC:
        """The learner."""
        return self._training.learner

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
        self._load_deferred_replay()
        self._ranks.lead(lambda: self._learn(num_learning_iterations, init_at_random_ep_len))

    def save(self, path: str | Path, infos: dict[str, Any] | None = None) -> None:
        """Writes all that a resume needs into one file, with every rank's replay buffer and the user's `infos`."""
        file = Path(path).expanduser()
        check_loadable(infos)
        self._load_deferred_replay()
        self._ranks.lead(lambda: write_model_file(file, self._training.state_dict() | self._labels(infos)))

    def load(
        self,
        path: str | Path,
        load_optimizer: bool | Mapping[str, bool] | None = True,
        strict: bool = True,
        map_location: Any = None,
        *,
        load_cfg: Mapping[str, bool] | None = None,
    ) -> dict[str, Any]:
        """Restores the weights, the replay buffer and the iteration, and returns the state.

        A runner without a `log_dir` most often only plays. It reads a replay file at the next `learn` or `save`.

        Args:
            path: A `model_N.pt`, which goes on with its run's last saved buffer, or a file that `save` wrote.
            load_optimizer: Whether to load Adam's moments. A dict is a `load_cfg`, which rsl_rl takes in this place.
            strict: If false, the actor or the critics stay as they are where their shapes differ.
            map_location: Has no effect. A file is read on the host, and copied to the runner's device.
            load_cfg: Which of `actor`, `critic`, `optimizer`, `iteration` and `replay` to load. Default: all.
        """
        file = Path(path).expanduser().absolute()
        parts = _parts_to_load(load_optimizer, load_cfg)
        state = read_model_file(file)
        self._check_groups(file, state["obs_groups"], parts)
        needs_replay_file = "replay" in parts and not replays_of(state)
        if needs_replay_file and self._folder:
            state = self._with_replay_file(file, state)
        self._training.load_state_dict(share_of(state, self._ranks.rank), parts, strict)
        self._deferred_replay = _DeferredReplay(file, state, strict) if needs_replay_file and not self._folder else None

        if "iteration" in parts:
            self._go_on_from(file, state["run_id"])
        if parts & {"iteration", "replay"}:
            # A run's replay file is written over only by a runner that is sure to go on with its rows.
            goes_on = self._is_in_log_dir(file) and parts >= {"iteration", "replay"} and strict
            self._replay_name = state["replay_file"] if goes_on and "replay_file" in state else new_replay_name()
        return state

    def get_inference_policy(self, device: str | torch.device | None = None) -> SACPolicy:
        """A frozen copy of the policy as it is now. It takes a dict of groups, or the actor's groups joined."""
        policy = self._training.learner.get_inference_policy(device)
        policy.groups = self._obs_groups[0]
        return policy

    def export_policy_to_onnx(self, path: str | Path, filename: str = "policy.onnx", verbose: bool = False) -> None:
        """Writes the policy with its normaliser into the folder `path`. Its input is the actor's groups, joined."""
        if not self._ranks.rank:
            export_onnx(self.get_inference_policy("cpu"), Path(path).expanduser() / filename, verbose)

    def export_policy_to_jit(self, path: str | Path, filename: str = "policy.pt") -> None:
        """Writes the same policy as TorchScript."""
        if not self._ranks.rank:
            export_jit(self.get_inference_policy("cpu"), Path(path).expanduser() / filename)

    def add_git_repo_to_log(self, repo_file_path: str | Path) -> None:
        """Writes the commit and the uncommitted changes of the repository around that file to `log_dir/git/`."""
        if self._folder and not self._ranks.rank:
            log_git_state(Path(repo_file_path).expanduser().resolve(), self._folder.path)

    def close(self) -> None:
        """Ends the processes that it started: the collectors, and the active sampler's."""
        self._training.source.close()

    def _learn(self, iterations: int, at_random_lengths: bool) -> None:
        """The loop, on rank 0: collect, learn, log, save."""
        config = self._config
        training = self._training
        last_iteration = training.iteration + iterations
        last_step = training.step + iterations * training.steps_per_iteration
        files = ModelFiles(self._folder, training, self._labels(), self._files_written) if self._folder else None

        with self._open_run(iterations, files) as run, StepBar(training.step, last_step) as bar, run.training():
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
                if files and config.save_interval and training.iteration % config.save_interval == 0:
                    files.save_at_interval(run)

    def _check_groups(self, file: Path, saved_groups: list[list[str]], parts: Set[str]) -> None:
        """Refuses to load a part that would take its inputs for others."""
        saved_actor, saved_critic = saved_groups
        own_actor, own_critic = self._obs_groups
        misread: set[str] = set()
        if saved_actor != own_actor:
            misread |= {"actor", "replay"}
        if saved_critic != own_critic:
            misread |= {"critic", "replay"}
        if parts & misread:
            raise UserError(f"{file} was trained on the groups {saved_groups}, and obs_groups are {self._obs_groups}.")

    def _go_on_from(self, file: Path, run_id: str) -> None:
        """Joins the file's run if it is in `log_dir`. Any other starts a new run, which must not log into the old."""
        self._files_written = []
        self._is_resuming = self._is_in_log_dir(file)
        if self._is_resuming:
            self._run_id = run_id

    def _is_in_log_dir(self, file: Path) -> bool:
        return self._folder is not None and file.resolve().parent == self._folder.path.resolve()

    def _with_replay_file(self, file: Path, state: dict[str, Any]) -> dict[str, Any]:
        """A model file's state with the buffers of its replay file, if that is beside it."""
        path = file.resolve().parent / state.get("replay_file", "replay buffer")
        if not path.exists():
            self._warn(
                f"There is no {path.name} beside {file}, so the replay buffer starts empty. "
                "The policy collects learning_starts transitions before it updates."
            )
            return state
        buffers = read_replay_file(path)
        if buffers["iter"] != state["iter"]:
            self._warn(f"{file.name} goes on with its run's last saved replay buffer, of iteration {buffers['iter']}.")
        return with_replays(state, buffers["replays"])

    def _load_deferred_replay(self) -> None:
        deferred = self._deferred_replay
        if deferred:
            state = self._with_replay_file(deferred.file, deferred.state)
            self._training.load_state_dict(share_of(state, self._ranks.rank), {"replay"}, deferred.strict)
            self._deferred_replay = None

    @contextmanager
    def _open_run(self, iterations: int, files: ModelFiles | None) -> Iterator[Run]:
        """A `Run` in `log_dir`, which as rsl_rl's has no `run.json` and no `checkpoints/`."""
        folder = self._folder
        training = self._training
        if folder is None or files is None:
            with Run(training, folder=None) as run:
                yield run
            return

        with Run(training, folder, checkpoints=files, how_to_resume="Go on with load() and learn().") as run:
            files.clear_leftovers()
            saves = times_due(self._config.save_interval, training.iteration, training.iteration + iterations)
            disk_use = training.disk_use(
                iterations, saves, len(self._files_written), replays_held=int(files.replay_path.exists()), replays=1
            )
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
        history = self._rows_tracked
        project = self._config.wandb_project
        with tracking(self._loggers, log_dir, self._run_id, log_dir.name, settings, history, project) as send:

            def send_by_iteration(row: Row) -> None:
                self._rows_tracked.append(_by_iteration(row))
                send(self._rows_tracked[-1])

            yield send_by_iteration

    def _labels(self, infos: dict[str, Any] | None = None) -> dict[str, Any]:
        """What a file holds beside the state."""
        return {
            "run_id": self._run_id,
            "obs_groups": self._obs_groups,
            "replay_file": self._replay_name,
            "infos": infos,
        }

    def _warn(self, message: str) -> None:
        if not self._ranks.rank:
            warn(message)


def _parts_to_load(load_optimizer: bool | Mapping[str, bool] | None, load_cfg: Mapping[str, bool] | None) -> Set[str]:
    """The parts that `load`'s arguments ask for."""
    if load_optimizer is None:  # in the place of rsl_rl's `load_cfg`
        load_optimizer = True
    if isinstance(load_optimizer, Mapping):
        return validate(LoadConfig, load_optimizer).parts()
    parts = PARTS if load_cfg is None else validate(LoadConfig, load_cfg).parts()
    return parts if load_optimizer else parts - {"optimizer"}


def _by_iteration(row: Row) -> Row:
    """A row of metrics as rsl_rl gives it to a tracker."""
    return row | {"step": row["iteration"], "Perf/total_steps": row["step"]}
