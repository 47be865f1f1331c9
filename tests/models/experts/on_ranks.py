"""What each rank runs for `test_ranks`: a step on each case, of which rank 0 writes the outcome."""

import sys
from pathlib import Path

import torch

from grpo import GRPOConfig, Learner
from tests.learner.examples import ADAM, saved_vectors
from tests.models.experts.mixtures import make_mixture, with_lora
from tests.models.experts.test_routing import routed_samples
from tests.tiny import make_tokenizer

CASES = ("all weights", "LoRA", "LoRA, checkpointed", "bf16")


def take_step(case, folder):
    """The routing leaves some experts idle, and one rank has fewer micro-batches, or none."""
    model = make_mixture("deepseek_v3")
    bias = model.model.layers[1].mlp.gate.e_score_correction_bias
    bias_as_given = bias.clone()
    optim = ADAM | {"tokens_per_micro_batch": 16, "activation_checkpointing": "checkpointed" in case}
    config = GRPOConfig(precision="bf16" if case == "bf16" else "fp32", optim=optim)
    learner = Learner(with_lora(model) if "LoRA" in case else model, config, tokenizer=make_tokenizer(), max_length=100)
    samples = routed_samples(layer_count=1, expert_count=4)
    samples[1].routing[:11] = 3 - samples[1].routing[:11].clip(0)  # it disagrees about the prompt
    samples[1].routing[1] = -1
    learner.forward_backward(samples[:1], lambda logprobs: -logprobs)
    result = learner.forward_backward(samples, lambda logprobs: -logprobs)
    learner.optim_step()
    assert model.model.layers[1].mlp.gate.e_score_correction_bias.equal(bias_as_given)
    _, momentum = saved_vectors(learner, folder / case)
    return {
        "metrics": result.metrics,
        "momentum": momentum,
        "after": torch.cat(learner.logprobs(samples)),
    }, learner.rank


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for case in CASES:
        outcome, rank = take_step(case, folder)
        if rank == 0:
            torch.save(outcome, folder / f"{case}.pt")
