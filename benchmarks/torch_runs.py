"""What the benchmarks on the tasks in torch share: evaluation on held-out starts, and curves that are kept."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch

from grpo.runtime.run_folder import RunFolder

Curve = list[dict[str, float]]  # rows of `step` (samples), `iteration`, `eval/return`, `cpu_time` and `wall_time`

_HELD_OUT_EPISODES = 2048
_HELD_OUT_SEED = 987_654_321


@torch.no_grad()
def evaluate(policy: Callable[[Any], torch.Tensor], task: type) -> float:
    """The mean return of one episode from each held-out start. The starts are the same in every call."""
    env = task(_HELD_OUT_EPISODES, seed=_HELD_OUT_SEED)
    obs = env.get_observations()
    playing = torch.ones(env.num_envs, dtype=torch.bool)
    returns = torch.zeros(env.num_envs)
    for _ in range(env.max_episode_length):
        obs, rewards, dones, _ = env.step(policy(obs))
        returns += rewards * playing
        playing &= dones == 0
    return returns.mean().item()


def learning_curve(runner: Any, stops: Iterable[int], steps_per_env: int = 1) -> Iterator[dict[str, float]]:
    """Trains our runner or rsl_rl's, and evaluates its mean action at each of these iterations, outside the times.

    As in Isaac Lab's script, the first episodes have random lengths.
    """
    done = 0
    cpu_time = 0.0
    wall_time = 0.0
    for stop in stops:
        cpu_began = time.process_time()
        wall_began = time.perf_counter()
        if stop > done:
            runner.learn(stop - done, init_at_random_ep_len=done == 0)
        cpu_time += time.process_time() - cpu_began
        wall_time += time.perf_counter() - wall_began
        done = stop
        yield {
            "step": done * steps_per_env * runner.env.num_envs,
            "iteration": done,
            "eval/return": evaluate(runner.get_inference_policy(), type(runner.env)),
            "cpu_time": cpu_time,
            "wall_time": wall_time,
        }


def kept_curve(
    path: Path, settings: dict[str, Any], iterations: int, train: Callable[[], Iterable[dict[str, float]]]
) -> Curve:
    """The curve up to that iteration. The folder's run is reused if it had these settings and was evaluated there."""
    folder = RunFolder(path)
    settings_file = path / "settings.json"
    settings_text = json.dumps(settings, indent=2, sort_keys=True)
    has_same_settings = settings_file.exists() and settings_file.read_text() == settings_text
    if has_same_settings and any(row["iteration"] == iterations for row in folder.read_metrics()):
        print(f"Reusing the run in {path}. If the code has changed since, delete it.")
    else:
        path.mkdir(parents=True, exist_ok=True)
        folder.write_metrics([])
        settings_file.write_text(settings_text)
        with redirect_stdout(sys.stderr):
            for row in train():
                folder.append_metrics(row)
    return [row for row in folder.read_metrics() if row["iteration"] <= iterations]
