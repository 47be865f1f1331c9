"""Our runner at its defaults beside rsl_rl's PPO, on the task `Reach` with 1,024 environments and one thread."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from rsl_rl.runners import OnPolicyRunner

from benchmarks.torch_runs import Curve, kept_curve, learning_curve
from grpo.control import OffPolicyRunner, Reach
from grpo.control.config import SACConfig

NUM_ENVS = 1024
PPO_STEPS_PER_ENV = 24
_PPO_EVAL_INTERVAL = 2  # about as many samples as between our evaluations
_EARLY_ITERATION = 300


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--sides", nargs="+", choices=["ppo", "grpo"], default=["ppo", "grpo"])
    parser.add_argument("--ppo-iterations", type=int, default=300, help="each is 24 steps of every environment")
    parser.add_argument("--ppo-normalization", action="store_true", help="PPO normalises its observations")
    parser.add_argument("--iterations", type=int, help="ours; by default, enough for a fifth of PPO's samples")
    parser.add_argument("--eval-interval", type=int, default=50, help="our iterations between evaluations")
    parser.add_argument("--runs", type=Path, default=Path("runs/sac_parallel"), help="finished runs here are reused")
    args = parser.parse_args()
    torch.set_num_threads(1)
    iterations = args.iterations or args.ppo_iterations * PPO_STEPS_PER_ENV // 5
    for seed in args.seeds:
        print(f"Seed {seed}")
        curves = {}
        if "ppo" in args.sides:
            name = "ppo-normalized" if args.ppo_normalization else "ppo"
            settings = ppo_config(args.ppo_normalization) | {"num_envs": NUM_ENVS, "eval_interval": _PPO_EVAL_INTERVAL}
            train = partial(train_ppo, seed, args.ppo_iterations, args.ppo_normalization)
            curves["ppo"] = kept_curve(args.runs / f"{name}-{seed}", settings, args.ppo_iterations, train)
            report_ppo(curves["ppo"])
        if "grpo" in args.sides:
            settings = SACConfig().model_dump() | {"num_envs": NUM_ENVS, "eval_interval": args.eval_interval}
            train = partial(train_ours, seed, iterations, args.eval_interval)
            curves["grpo"] = kept_curve(args.runs / f"grpo-{seed}", settings, iterations, train)
            report_ours(curves["grpo"])
        if len(curves) == 2:
            compare(curves["grpo"], curves["ppo"])


def ppo_config(normalize: bool = False) -> dict[str, Any]:
    """The settings of Isaac Lab's `FrankaReachPPORunnerCfg`, under rsl_rl 6's names."""
    network = {"class_name": "MLPModel", "hidden_dims": [64, 64], "activation": "elu", "obs_normalization": normalize}
    return {
        "num_steps_per_env": PPO_STEPS_PER_ENV,
        "save_interval": 50,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution", "init_std": 1.0}},
        "critic": network,
        "algorithm": {
            "class_name": "PPO",
            "learning_rate": 1e-3,
            "schedule": "adaptive",
            "desired_kl": 0.01,
            "num_learning_epochs": 8,
            "num_mini_batches": 4,
            "clip_param": 0.2,
            "entropy_coef": 0.001,
            "value_loss_coef": 1.0,
            "use_clipped_value_loss": True,
            "gamma": 0.99,
            "lam": 0.95,
            "max_grad_norm": 1.0,
        },
    }


def train_ppo(seed: int, iterations: int, normalize: bool) -> Iterator[dict[str, float]]:
    torch.manual_seed(seed)
    runner = OnPolicyRunner(Reach(NUM_ENVS, seed=seed), ppo_config(normalize))
    return learning_curve(runner, [*range(0, iterations, _PPO_EVAL_INTERVAL), iterations], PPO_STEPS_PER_ENV)


def train_ours(seed: int, iterations: int, eval_interval: int) -> Iterator[dict[str, float]]:
    torch.manual_seed(seed)
    runner = OffPolicyRunner(Reach(NUM_ENVS, seed=seed), {})
    stops = {*range(0, iterations, eval_interval), min(_EARLY_ITERATION, iterations), iterations}
    return learning_curve(runner, sorted(stops))


def report_ppo(curve: Curve) -> None:
    """Says how flat the curve has become, since a PPO that is stopped early would be easy to reach."""
    print(f"  PPO starts at {curve[0]['eval/return']:.2f}, and ends at {describe(curve[-1])}")
    fifth = max(len(curve) // 5, 1)
    returns = [row["eval/return"] for row in curve]
    before = fmean(returns[-2 * fifth : -fifth])
    print(f"  PPO's mean over the last two fifths of its run: {before:.3f}, then {fmean(returns[-fifth:]):.3f}")


def report_ours(curve: Curve) -> None:
    for row in curve[:-1]:
        if row["iteration"] == _EARLY_ITERATION:
            print(f"  grpo is at {describe(row)}")
    print(f"  grpo ends at {describe(curve[-1])}")


def compare(ours: Curve, ppo: Curve) -> None:
    """Sets our samples against PPO's whole run, and against what PPO itself needed, which a longer run cannot raise.

    The last few hundredths of a return take most of a run, so it also compares the sides a little short of the end.
    """
    start = ppo[0]["eval/return"]
    final = ppo[-1]["eval/return"]
    goals = {
        "PPO's final return": final,
        "99% of PPO's gain": start + 0.99 * (final - start),
        "95% of PPO's gain": start + 0.95 * (final - start),
    }
    for name, goal in goals.items():
        print(f"  {name}, {goal:.2f}:")
        ppo_row = first_reaching(goal, ppo) or ppo[-1]
        print(f"    PPO first reaches {describe(ppo_row)}")
        our_row = first_reaching(goal, ours)
        if our_row is None:
            print(f"    grpo does not reach it. Its best is {max(row['eval/return'] for row in ours):.2f}.")
            continue
        print(f"    grpo first reaches {describe(our_row)}")
        for span, row in {"to get there": ppo_row, "in all": ppo[-1]}.items():
            samples = our_row["step"] / row["step"]
            seconds = our_row["cpu_time"] / row["cpu_time"]
            print(f"    Of what PPO takes {span}, that is {samples:.3f} of the samples and {seconds:.2f} of the time")


def first_reaching(goal: float, curve: Curve) -> dict[str, float] | None:
    return next((row for row in curve[1:] if row["eval/return"] >= goal), None)


def describe(row: dict[str, float]) -> str:
    return (
        f"{row['eval/return']:.2f} after {row['iteration']:,} iterations: {row['step']:,} samples, "
        f"{row['cpu_time']:.0f} s of CPU time, {row['wall_time']:.0f} s of wall time"
    )


if __name__ == "__main__":
    main()
