"""How a step's time and memory grow with ten times the prompt, the response or the group, and what LoRA changes."""

import random
from dataclasses import replace

from benchmarks.measure import measure
from benchmarks.workloads import Workload, checksum

STEPS, PROMPTS, WORDS = 2, 2, 100


def stories(words: int) -> list[dict[str, str]]:
    """Prompts that share no lead. The model goes on with such a list rather than stop."""
    choices = random.Random(0).choices
    vocabulary = ["red", "dog", "runs", "home", "tree", "blue", "sings", "river", "cold", "stone"]
    return [{"prompt": " ".join(choices(vocabulary, k=words))} for _ in range(STEPS * PROMPTS)]


def main() -> None:
    base = Workload(stories(WORDS), checksum, 32, STEPS, prompts_per_step=PROMPTS, group_size=4)
    variants = {
        "base": (base, 0),
        "LoRA, rank 16": (base, 16),
        "10x prompt": (replace(base, rows=stories(10 * WORDS)), 0),
        "10x response": (replace(base, new_tokens=10 * base.new_tokens), 0),
        "10x group": (replace(base, group_size=10 * base.group_size), 0),
    }
    first = None
    for name, (workload, rank) in variants.items():
        result = measure("grpo", workload, lora_rank=rank)
        flops = sum(work.flops for step in result.steps for work in step["work"].values())
        first = first or (result.seconds_per_step, flops)
        needed = "" if rank else f" for {flops / first[1]:.1f}x the FLOPs"
        print(f"{name:15}{result}   {result.seconds_per_step / first[0]:.2f}x the time{needed}", flush=True)


if __name__ == "__main__":
    main()
