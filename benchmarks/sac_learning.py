"""SAC's return against steps and wall time, beside Stable-Baselines3's. Both run with their defaults on one thread."""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import stable_baselines3
import torch
from stable_baselines3.common.callbacks import ConvertCallback

from grpo.control.gym_env import GymEnv, evaluate
from grpo.runtime.run_folder import RunFolder
from grpo.runtime.seeds import derive_seed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="HalfCheetah-v5")
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--eval-steps", type=int, default=5000)
    parser.add_argument("--eval-episodes", type=int, default=10)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--sides", nargs="+", choices=["grpo", "sb3"], default=["grpo", "sb3"])
    parser.add_argument("--runs", type=Path, default=Path("runs/sac_learning"), help="finished runs here are reused")
    args = parser.parse_args()
    curves: dict[str, list[list[dict[str, Any]]]] = {side: [] for side in args.sides}
    for seed in args.seeds:
        for side in args.sides:
            folder = RunFolder(args.runs / args.env / f"{side}-{seed}")
            if not any(row["step"] == args.steps for row in evaluations(folder)):
                {"grpo": train_ours, "sb3": train_peer}[side](args, seed, folder)
            curves[side].append([row for row in evaluations(folder) if row["step"] <= args.steps])
            last = curves[side][-1][-1]
            print(f"{side}, seed {seed}: {last['eval/return']:.0f} in {last['train_time']:.0f} s", flush=True)
    ends = {
        side: [median(curve[-1][name] for curve in runs) for name in ("eval/return", "train_time")]
        for side, runs in curves.items()
    }
    for side, (score, seconds) in ends.items():
        print(f"{side}, median: {score:.0f} in {seconds:.0f} s")
    if len(ends) == 2:
        goal, seconds = ends["sb3"]
        reached = median(
            next((row["train_time"] for row in curve if row["eval/return"] >= goal), float("inf"))
            for curve in curves["grpo"]
        )
        print(f"grpo reaches {goal:.0f} in {reached:.0f} s (median), {reached / seconds:.2f} of SB3's time")


def evaluations(folder: RunFolder) -> list[dict[str, Any]]:
    return [row for row in folder.read_metrics() if "eval/return" in row]


def train_ours(args: argparse.Namespace, seed: int, folder: RunFolder) -> None:
    settings = {"env": args.env, "total_steps": args.steps, "seed": seed, "output_dir": folder.path, "resume": True}
    settings |= {"eval_steps": args.eval_steps, "eval_episodes": args.eval_episodes}
    flags = [f"--{name}={value}" for name, value in settings.items()]
    subprocess.run([sys.executable, "-m", "grpo", "sac", *flags], check=True, stdout=sys.stderr)


def train_peer(args: argparse.Namespace, seed: int, folder: RunFolder) -> None:
    """Evaluated by the same code on the same episodes. As in our own `train_time`, that does not count.

    Its time is CPU time, which on one thread is its wall time on an idle machine. Ours is wall time.
    """
    torch.set_num_threads(1)
    model, held_out = (
        stable_baselines3.SAC("MlpPolicy", args.env, seed=seed),
        GymEnv(args.env, {}, args.eval_episodes, 0),
    )
    folder.write_metrics([])
    began = time.process_time()

    def policy(obs: dict[str, torch.Tensor]) -> torch.Tensor:
        return torch.from_numpy(model.predict(obs["policy"].numpy(), deterministic=True)[0])

    def on_step(*_: object) -> bool:
        nonlocal began
        if model.num_timesteps % args.eval_steps == 0 or model.num_timesteps == args.steps:
            paused = time.process_time()
            row = {"step": model.num_timesteps, "train_time": paused - began}
            folder.append_metrics(row | evaluate(policy, held_out, derive_seed(seed, "eval")))
            began += time.process_time() - paused
        return True

    model.learn(args.steps, ConvertCallback(on_step))


if __name__ == "__main__":
    main()
