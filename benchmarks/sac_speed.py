"""The time of a whole SAC step beside Stable-Baselines3's. Both run with their defaults on one thread."""

import argparse
import sys
import time
from contextlib import redirect_stdout

import stable_baselines3
import torch

from grpo.control import OffPolicyRunner
from grpo.control.gym_env import GymEnv

TURN = 500  # steps. The sides take turns, so that a busy spell slows both alike.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="HalfCheetah-v5")
    parser.add_argument("--steps", type=int, default=10_000)
    args = parser.parse_args()
    torch.set_num_threads(1)
    peer = stable_baselines3.SAC("MlpPolicy", args.env, seed=0)
    runner = OffPolicyRunner(GymEnv(args.env, {}, 1, seed=0), {"log_interval": TURN})
    sides = {"SB3": lambda: peer.learn(TURN, reset_num_timesteps=False), "grpo": lambda: runner.learn(TURN)}
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(args.steps // TURN):
        for name, train in sides.items():
            began = time.process_time()
            with redirect_stdout(sys.stderr):
                train()
            seconds[name].append(time.process_time() - began)

    warm_up = runner.alg.schedule.learning_starts // TURN
    for span, first in {"All steps": 0, "Once both sides update": warm_up}.items():
        step = {name: sum(turns[first:]) / (TURN * len(turns[first:])) for name, turns in seconds.items()}
        times = ", ".join(f"{name} {1000 * value:.1f} ms" for name, value in step.items())
        print(f"{span}: {times} of CPU time a step, a ratio of {step['grpo'] / step['SB3']:.2f}")


if __name__ == "__main__":
    main()
