"""What each rank runs for `test_shards`: an update of each case, of which rank 0 writes the outcome."""

import faulthandler
import json
import sys
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from grpo import GRPOConfig, Learner
from grpo.learner.launch import join_ranks
from grpo.runtime.checkpoint import read_checkpoint
from grpo.runtime.config import merge
from tests import tiny
from tests.learner.examples import ADAM
from tests.learner.mishaps import make_samples, weighted

SETTINGS = {
    "precision": "fp32",
    "optim": ADAM | {"tokens_per_micro_batch": 40, "weight_decay": 0.5},
    "rollout": {"engine": "local", "max_completion_length": 4},
}


class SometimesIdle(nn.Module):
    """Stands for experts that are modules of their own. Only the longest sample reaches one, and none the other."""

    def __init__(self, mlp):
        super().__init__()
        self.mlp = mlp
        self.rare = nn.Linear(32, 32)
        self.idle = nn.Linear(32, 32)

    def forward(self, hidden):
        later = hidden[:, 28:]
        return self.mlp(torch.cat([hidden[:, :28], self.rare(later)], 1) if later.numel() else hidden)


def with_idle_experts(seed):
    model = tiny.make_model(seed=seed)
    model.model.layers[0].mlp = SometimesIdle(model.model.layers[0].mlp)
    return model


def take_step(model, settings, folder):
    """`model` is a folder. Without one, each rank brings another loaded model, and rank 0's must count."""
    config = GRPOConfig(**merge(SETTINGS, settings))
    launch = join_ranks(config)
    model = model or with_idle_experts(launch.ranks.rank)
    learner = Learner(model, config, tokenizer=tiny.make_tokenizer(), max_length=100, launch=launch)
    learner.keep_reference()
    samples = make_samples(0)
    samples[:2] = [replace(sample, example=0) for sample in samples[:2]]  # on the plain path, one rank has two passes
    learner.forward_backward(samples, weighted)
    learner.optim_step()
    learner.save(folder)
    state = read_checkpoint(folder)["learner"]
    sampled = learner.sample([[5, 6, 7]])[0][0].sequences[0]
    return {
        "strategy": learner.sharding.name,
        "is_fast": learner.sharding.policy.fast,
        "weights": {name: weight.clone() for name, weight in state["weights"].items()},
        "gradient": {name: 10 * one["exp_avg"] for name, one in state["optimizer"].items() if one},
        "checksums": state["reference"],
        "reference": torch.cat(learner.logprobs(make_samples(1), reference=True)),
        "after": torch.cat(learner.logprobs(make_samples(1))),
        "sampler's error": (learner.logprobs([sampled.to_sample()])[0] - torch.tensor(sampled.logprobs)).abs().max(),
    }, learner.rank


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for name, (model, settings) in json.loads((root / "cases.json").read_text()).items():
        print(name, flush=True)
        if torch.cuda.is_available():  # a collective that hangs would say nothing for half an hour
            faulthandler.dump_traceback_later(60, exit=True)
        outcome, rank = take_step(model, settings, root / name)
        if rank == 0:
            torch.save(outcome, root / f"{name}.pt")
