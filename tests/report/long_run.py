"""A made-up run of any length, for the tests and the benchmark."""

import json
import os
import random
from pathlib import Path

STEPS, GROUP_SIZE = 10_000, 8
_DISTINCT = 100  # the other steps' rollouts are hard links, which spares the disk


def write_long_run(folder: Path, groups: int, tokens: int, steps: int = STEPS) -> None:
    """With 60 noisy metrics, a curriculum, and text that swells when it is escaped."""
    (folder / "rollouts").mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps({"format_version": 1, "algorithm": "grpo"}))
    rollout = {"prompts_per_step": groups, "group_size": GROUP_SIZE}
    (folder / "config.yaml").write_text(json.dumps({"max_steps": steps, "rollout": rollout}))
    noise, logged = random.Random(0).random, folder
    with (folder / "metrics.jsonl").open("w") as metrics, (folder / "curriculum.jsonl").open("w") as choices:
        for step in range(1, steps + 1):
            print(json.dumps(_metrics(step, steps, groups, noise)), file=metrics)
            for _ in range(groups):
                level = 1 + int(8 * noise() * step / steps)
                print(json.dumps({"step": step, "parameters": {"level": level}, "performance": noise()}), file=choices)
            path = folder / f"rollouts/step-{step:06d}.jsonl"
            if (step - 1) % _DISTINCT and step < steps:
                os.link(logged, path)
            else:
                (logged := path).write_text("".join(_group(step, group, tokens) for group in range(groups)))


def _metrics(step, steps, groups, noise):
    row = {"step": step, "reward": step / steps + noise() / 5, "step_time": 6 + noise()}
    row |= {name: noise() for name in ("reward_std", "entropy", "loss", "grad_norm", "frac_reward_zero_std")}
    row |= {"time/rollout": 3 + noise(), "time/learn": 1 + noise(), "time/sampler_idle": noise()}
    row |= {f"time/rollout/{phase}": noise() for phase in ("prefill", "decode", "rewards")}
    row |= {"groups/started": step * groups, "groups/trained": step * groups, "groups/held": 0}
    for name in "abcd":
        row |= {f"rewards/{name}/mean": noise(), f"rewards/{name}/std": noise(), f"rewards/{name}/failures": 0}
    return row | {f"custom/{number}": noise() for number in range(61 - len(row))}


def _group(step, group, tokens):
    row = {"step": step, "group_id": group, "prompt_id": group, "prompt": f"Question {group}"}
    row |= {"completion": "<a é" * tokens, "completion_ids": [12345] * tokens, "logprobs": [-1.2345678] * tokens}
    return "".join(json.dumps(row | {"reward": index % 2, "advantage": 0.0}) + "\n" for index in range(GROUP_SIZE))
