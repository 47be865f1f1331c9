"""The quickstart through the local engine, and through a real vLLM server at staleness 0 and 2."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.learning import describe

RUNS = {
    "local": ["--rollout.engine", "local"],
    "vllm-0": ["--rollout.engine", "vllm", "--rollout.max_staleness", "0"],
    "vllm-2": ["--rollout.engine", "vllm", "--rollout.max_staleness", "2", "--cpu_threads", "1"],
}
_MEANS = ("step_time", "time/delivery", "staleness/mean", "sampling/logprob_gap", "sampling/importance_truncated")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--seeds", nargs="+", default=["0"])
    parser.add_argument("--executable", default=".venv-vllm/bin/vllm")
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the server is a CPU build
    for seed in args.seeds:
        for name in args.runs:
            before, *steps = train(*RUNS[name], "--seed", seed, "--rollout.vllm.executable", args.executable)
            means = {key: fmean(row.get(key, 0) for row in steps) for key in _MEANS}
            print(describe(f"{name}, seed {seed}  ", [row["reward"] for row in steps]))
            print(
                f"  held out {before['eval/reward']:.3f} to {steps[-1]['eval/reward']:.3f},",
                *(f"{key} {mean:.3g}," for key, mean in means.items()),
                f"dropped as stale {steps[-1]['groups/dropped/stale']}",
                flush=True,
            )


def train(*flags: str) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "grpo", "train", "--output_dir", folder, *flags]
        subprocess.run(command, check=True, stdout=sys.stderr)
        return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


if __name__ == "__main__":
    main()
