"""Each rank's peak memory in loading, resuming, saving and writing `final/`, and how long a save holds training up.

    python -m benchmarks.sharding [--ranks 2 4] [--strategies zero3 fsdp]

The model is random, has the shape of Qwen2.5-0.5B, and trains in bf16 on CPU ranks. It takes 21 GB of memory and 20 of
disk. Each launch resumes from the checkpoint of the one before it, and so from another strategy or number of ranks.

A rank's bound is 1.3 times its share, plus one decoder layer in fp32, its interpreter and, in a save, one copy of its
part. A save's stall is compared with a peer on the same ranks, which gathers each tensor for rank 0 to write.
The exit status is 1 if a peak is over its bound, or a stall is not under a third of the peer's.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from grpo.runtime.host_memory import available_host_bytes
from tests.tiny import make_tokenizer

ROOT = Path(__file__).parent.parent
SHARE_BYTES = 2 + 4 + 4 + 8  # for each weight: the policy, its master, its gradient and Adam's moments
PART_BYTES = 4 + 8
INTERPRETER_BYTES = 6 * 10**8  # about, to refuse a machine that is too small. The bound uses what is measured.
PHASES = ("loading", "resuming", "saving", "final/")


@dataclass(frozen=True)
class Model:
    folder: Path
    weights: int
    weights_in_a_layer: int
    embeddings: int

    def bound(self, phase: str, ranks: int, interpreter: int) -> float:
        staged = PART_BYTES * self.weights / ranks if phase == "saving" else 0
        return 1.3 * SHARE_BYTES * self.weights / ranks + 4 * self.weights_in_a_layer + interpreter + staged


def write_model(folder: Path, layers: int, vocabulary: int) -> Model:
    tokenizer = make_tokenizer()
    config = Qwen2Config(
        vocab_size=vocabulary,
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=layers,
        num_attention_heads=14,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    in_a_layer = sum(weight.numel() for weight in model.model.layers[0].parameters())
    return Model(folder, model.num_parameters(), in_a_layer, vocabulary * config.hidden_size)


def launch(strategy: str, ranks: int, model: Model, output: Path, resume: Path | None) -> None:
    """Runs the ranks, which leave their checkpoint and figures in `output`."""
    in_a_step = ranks * SHARE_BYTES * model.embeddings  # each rank gathers them, and has their gradient whole
    needed = SHARE_BYTES * model.weights + ranks * INTERPRETER_BYTES + max(PART_BYTES * model.weights, in_a_step)
    if available_host_bytes() < needed:
        sys.exit(f"{ranks} ranks need {needed / 1e9:.0f} GB, and {available_host_bytes() / 1e9:.0f} are available.")
    output.mkdir()
    command = [
        *(Path(sys.executable).with_name("accelerate"), "launch", f"--num_processes={ranks}"),
        *("--config_file", ROOT / f"launch/cpu_{strategy}.yaml", ROOT / "benchmarks/sharding_rank.py"),
        *(model.folder, output, *(["--resume", resume] if resume else [])),
    ]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, cwd=output, env=environment, stdout=sys.stderr, check=True)


def report(name: str, figures: Any, model: Model) -> bool:
    """Prints each phase's figures for the rank that came nearest to its bound. Returns whether all are met."""
    ranks = figures["ranks"]
    shares = []
    for phase in PHASES:
        bounds = [model.bound(phase, len(ranks), rank["interpreter"]) for rank in ranks]
        used = [rank[phase]["peak"] / bound for rank, bound in zip(ranks, bounds, strict=True)]
        nearest = used.index(max(used))
        own = ranks[nearest][phase]
        shares.append(used[nearest])
        print(
            f"{name:9} {len(ranks)} ranks  {phase:9} {own['seconds']:5.1f} s  from {own['before'] / 1e9:5.2f} GB to a "
            f"peak of {own['peak'] / 1e9:5.2f}, bound {bounds[nearest] / 1e9:5.2f} ({used[nearest]:.2f})"
        )
    stall = figures["stall"]
    peer = ranks[0]["the peer"]["seconds"]
    print(f"{name:9} {len(ranks)} ranks  stall {stall:.1f} s, the peer's {peer:.1f} s ({stall / peer:.2f})", flush=True)
    return max(shares) <= 1 and stall < peer / 3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--strategies", nargs="+", default=["fsdp", "zero3"], choices=["zero3", "fsdp"])
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--vocabulary", type=int, default=151_936)
    args = parser.parse_args()
    met = []
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model = write_model(folder / "model", args.layers, args.vocabulary)
        print(f"{model.weights / 1e6:.0f}M weights", flush=True)
        earlier = folder / "first"
        launch("zero3", args.ranks[0], model, earlier, resume=None)  # which has Adam's state before any step
        for ranks in args.ranks:
            for strategy in args.strategies:
                output = folder / f"{strategy}-{ranks}"
                launch(strategy, ranks, model, output, resume=earlier / "checkpoint")
                met.append(report(strategy, json.loads((output / "figures.json").read_text()), model))
                shutil.rmtree(earlier)
                earlier = output
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
