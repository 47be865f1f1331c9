"""The time and memory that a trainer takes to start, for data sets of several sizes."""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from grpo import GRPOConfig, GRPOTrainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", nargs="+", type=int, default=[1000, 100_000, 1_000_000])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    for count in args.prompts:
        # A fresh process for each, so that the peak is its own.
        with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
            seconds, cpu_seconds, peak = pool.submit(start, args.model, count).result()
        print(f"{count:>9,} prompts: {seconds:.1f} s, {cpu_seconds:.1f} s of CPU, {peak / 1e9:.2f} GB", flush=True)


def start(model: str, count: int) -> tuple[float, float, int]:
    os.dup2(2, 1)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "prompts.jsonl")
        with path.open("w") as file:
            for number in range(count):
                prompt = f"A shop has {number} apples and gets 7 more. How many apples does it have now?"
                print(json.dumps({"prompt": prompt, "answer": str(number + 7)}), file=file)
        began, cpu_began = time.perf_counter(), time.process_time()
        GRPOTrainer(model, args=GRPOConfig(output_dir=Path(folder, "run"), data={"path": path, "eval_size": 100}))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return time.perf_counter() - began, time.process_time() - cpu_began, peak


if __name__ == "__main__":
    main()
