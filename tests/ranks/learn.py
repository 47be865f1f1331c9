"""What each rank runs for `test_gradients`: given cases, it writes what the learner made of them."""

import sys
from functools import partial

import torch

from grpo import GRPOConfig
from grpo.models.policy import Policy
from grpo.trainer.assembly import Assembly, Given
from tests.runs import ROWS, low_ids
from tests.tiny import VOCABULARY, make_tokenizer


def whole(value):
    return (value() if callable(value) else value).detach().to("cpu", copy=True)


def learn(learner, batches):
    steps, layout = [], learner.layout
    for version, groups in enumerate(batches):
        figures, state = learner.step(groups, version), learner.state_dict()
        momentum = {name: whole(one["exp_avg"]) for name, one in state["optimizer"].items() if one}
        weights = {name: whole(weight) for name, weight in state["weights"].items()}
        # As for a server that is replaced: weights are read after a probe.
        layout.logprobs(groups[0].responses[0], 1.0)
        sent = {name: whole(weight) for piece in layout.pieces(layout.trained) for name, weight in piece.items()}
        steps.append({"figures": figures, "sent": sent, "momentum": momentum, "weights": weights})
    return steps


if __name__ == "__main__":
    Policy.head_chunk_bytes = 64 * VOCABULARY  # so that ranks differ in their numbers of head chunks
    results = {}
    for name, (model, settings, batches) in torch.load(sys.argv[1], weights_only=False).items():
        print(name, flush=True)
        given = Given(model, [low_ids], ROWS, None, make_tokenizer(), None)
        assembly = Assembly(GRPOConfig(**settings), given, lambda: None)
        results[name] = assembly.ranks.lead(partial(learn, assembly.learner, batches))
    if not assembly.ranks.rank:
        torch.save((assembly.ranks.count, assembly.learner.layout.zero_stage, results), sys.argv[2])
