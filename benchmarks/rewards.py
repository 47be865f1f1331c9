"""Texts per second that a reward model scores on LLMBar, beside transformers' `pipeline`; and memory against rows."""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from transformers import pipeline

from grpo.data.config import PreferenceConfig
from grpo.data.preferences import Example, read_preferences
from grpo.evaluation.rewards import in_chunks, score_chunk
from grpo.models.hardware import best_precision
from grpo.rewards.config import RewardConfig, ScoringConfig
from grpo.rewards.functions import resolve_rewards
from grpo.rewards.scorer import Scorer

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
SPEED_TARGET = 1.5
MOST_MEMORY_GROWTH = 1.1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=os.environ.get("LLMBAR"), help="a folder of LLMBar's files; default $LLMBAR")
    parser.add_argument("--parts", nargs="+", choices=["speed", "memory"], default=["speed", "memory"])
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 2, 4, 8, 32])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if not args.data:
        parser.error("give a folder of LLMBar's files (github.com/princeton-nlp/LLMBar) with --data")
    examples = list(read_preferences(PreferenceConfig(path=args.data)))
    met = [
        speed(examples, args.batch_sizes, args.repeats) if part == "speed" else memory(examples) for part in args.parts
    ]
    raise SystemExit(not all(met))


def speed(examples: list[Example], batch_sizes: list[int], repeats: int) -> bool:
    """Both sides are timed from texts to scores, in the same precision, with the model loaded."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = torch.bfloat16 if best_precision(device) == "bf16" else torch.float32
    texts = [{"text": one.prompt, "text_pair": completion} for one in examples for completion in one.completions]
    peer = pipeline("text-classification", MODEL, function_to_apply="none", truncation=True, device=device, dtype=dtype)

    def theirs(batch_size: int) -> list[float]:
        return [result["score"] for result in peer(texts, batch_size=batch_size)]

    def rate(label: str, score: Callable[[], list[float]]) -> float:
        began = time.perf_counter()
        scores = score()
        per_second = len(texts) / (time.perf_counter() - began)
        gap = np.abs(np.subtract(scores, alone)).max()
        print(f"{label:24}{per_second:7.1f} texts/s, at most {gap:.1e} from the text scored alone", flush=True)
        return per_second

    alone = theirs(1)  # and a warm-up
    best = max(batch_sizes, key=lambda size: rate(f"pipeline, batch {size}", partial(theirs, size)))
    with closing(Scorer(resolve_rewards([RewardConfig(classifier=MODEL)]), ScoringConfig())) as scorer:
        sides = {"grpo": partial(ours, scorer, examples), f"pipeline, batch {best}": partial(theirs, best)}
        ratios = [np.divide(*(rate(*side) for side in sides.items())) for _ in range(repeats)]
    is_met = median(ratios) >= SPEED_TARGET
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(
        f"{median(ratios):.2f}x the pipeline's best ({spread}). Target {SPEED_TARGET}x: {'met' if is_met else 'MISSED'}"
    )
    return is_met


def ours(scorer: Scorer, examples: list[Example]) -> list[float]:
    found = []
    for chunk in in_chunks(examples):
        asyncio.run(score_chunk(scorer, chunk, lambda _, outcomes: found.extend(outcomes.values())))
    return [score for outcome in found for score in outcome.scores]


def memory(examples: list[Example]) -> bool:
    """The peak of the whole command. Each copy of a prompt is numbered, since equal texts are scored once."""
    peaks = []
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            rows = (
                {"prompt": f"{copy}. {one.prompt}", "responses": one.completions, "scores": one.truth}
                for copy in range(copies)
                for one in examples
            )
            (data := Path(folder) / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
            flags = ["--model", MODEL, "--data.path", str(data), "--output_dir", f"{folder}/out"]
            child = subprocess.Popen([sys.executable, "-m", "grpo", "eval-reward", *flags], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(child.pid, 0)
        assert status == 0, "grpo eval-reward failed"
        peaks.append(usage.ru_maxrss / 1e3)
        print(f"{copies * len(examples):6} rows: {peaks[-1]:.0f} MB", flush=True)
    is_met = peaks[1] <= MOST_MEMORY_GROWTH * peaks[0]
    print(f"{peaks[1] / peaks[0]:.2f}x the memory. Target {MOST_MEMORY_GROWTH}x: {'met' if is_met else 'MISSED'}")
    return is_met


if __name__ == "__main__":
    main()
