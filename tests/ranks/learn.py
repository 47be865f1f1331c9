"""What each rank runs for `test_gradients`: given cases, it writes what the learner made of them."""

import sys
from functools import partial
from pathlib import Path

import torch

from grpo import GRPOConfig, Learner
from grpo.algorithms.grpo import GRPO
from grpo.learner.launch import join_ranks
from grpo.models.policy import Policy
from tests.learner.examples import PLAIN_LOSSES, run_example, saved_state
from tests.learner.mishaps import train_through_mishaps
from tests.tiny import VOCABULARY, make_tokenizer


def whole(value):
    return value.detach().to("cpu", copy=True)


def learn(learner, batches):
    steps, sharding, grpo = [], learner.sharding, GRPO(learner, learner.config.loss)
    for version, groups in enumerate(batches):
        figures, state = grpo.learn(groups, version), saved_state(learner)
        momentum = {name: whole(one["exp_avg"]) for name, one in state["optimizer"].items() if one}
        weights = {name: whole(weight) for name, weight in state["weights"].items()}
        # As for a server that is replaced: weights are read after a probe.
        sharding.logprobs(groups[0].trajectories[0].sequences[0].to_sample(), 1.0)
        sent = {name: whole(weight) for piece in sharding.pieces(sharding.trained) for name, weight in piece.items()}
        steps.append({"figures": figures, "sent": sent, "momentum": momentum, "weights": weights})
    return steps


if __name__ == "__main__":
    Policy.head_chunk_bytes = 64 * VOCABULARY  # so that ranks differ in their numbers of head chunks
    results = {}
    for name, (model, settings, batches) in torch.load(sys.argv[1], weights_only=False).items():
        print(name, flush=True)
        config = GRPOConfig(**settings)
        launch = join_ranks(config)
        learner = Learner(model, config, tokenizer=make_tokenizer(), max_length=100, launch=launch)
        assert learner.sharding.policy.fast == (name != "the plain path")
        results[name] = launch.ranks.lead(partial(learn, learner, batches))
    folder, model = Path(sys.argv[2]).parent, sys.argv[3]
    for name in PLAIN_LOSSES:
        results[name] = run_example(name, model, folder)
    results["mishaps"] = train_through_mishaps(model, folder)
    if not launch.ranks.rank:
        torch.save((launch.ranks.count, learner.sharding.name, results), sys.argv[2])
