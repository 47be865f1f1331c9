"""Held-out games won by the doors recipe, beside a control: the same run with the environment's replies scrambled."""

import argparse
import random
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from grpo.envs import Doors
from grpo.runtime.run_folder import RunFolder

ROOT = Path(__file__).parents[1]
ENVIRONMENTS = {"true": "grpo.envs:Doors", "scrambled": "benchmarks.episodes_learning:ScrambledDoors"}
NEXT_ROOM = "Next room. "


class ScrambledDoors(Doors):
    """`Doors` with the same rooms and rewards, whose replies show the signs of another game.

    The first room is part of the prompt, and stays true. No later sign tells anything about the doors beside it.
    """

    def reset(self, seed: int | None = None, rooms: int = 2) -> str:
        self._other_seeds = random.Random(f"scrambled {self._seed if seed is None else seed}")
        return super().reset(seed, rooms)

    def step(self, reply: str) -> tuple[str, float, bool, dict[str, Any]]:
        text, reward, done, info = super().step(reply)
        if text.startswith(NEXT_ROOM):
            text = NEXT_ROOM + Doors().reset(seed=self._other_seeds.getrandbits(64))
        return text, reward, done, info


def games_won(environment: str, seed: int) -> tuple[float, float]:
    """Runs the recipe in an environment. Returns the share of held-out games won before training, and after."""
    with TemporaryDirectory() as folder:
        program = [sys.executable, "-m", "grpo", "train", "--config=recipes/doors.yaml"]
        flags = [f"--episodes.env={environment}", f"--seed={seed}", f"--output_dir={folder}"]
        subprocess.run([*program, *flags], check=True, cwd=ROOT, stdout=sys.stderr)
        scores = [row["eval/reward"] for row in RunFolder(Path(folder)).read_metrics() if "eval/reward" in row]
    return scores[0], scores[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    for seed in args.seeds:
        after = {}
        for replies, environment in ENVIRONMENTS.items():
            before, after[replies] = games_won(environment, seed)
            print(f"seed {seed}, {replies} replies: {before:.3f} before, {after[replies]:.3f} after", flush=True)
        print(f"seed {seed}, gap: {after['true'] - after['scrambled']:.3f}", flush=True)


if __name__ == "__main__":
    main()
