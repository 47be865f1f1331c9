"""What each rank runs for `test_memory`: an update whose budget is too large for the last rank's memory."""

import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

from grpo import GRPOConfig, Learner, Sample
from grpo.learner.launch import join_ranks
from grpo.learner.trials import Trials
from grpo.models.policy import Policy
from grpo.runtime.errors import RunError
from tests import tiny
from tests.learner.examples import ADAM, saved_vectors
from tests.learner.mishaps import weighted

FIXED_BYTES = 2**20
BYTES_PER_TOKEN = 2**14
TOKENS_THAT_FIT = 150  # in the small card
GPU_ROOM = 3 * 2**29  # the second call's activations take 5 GB or more


class Card:
    """Stands for a GPU on which a pass takes a fixed amount of memory, and an amount for each token."""

    def __init__(self, tokens_that_fit):
        self._tokens_that_fit = tokens_that_fit
        self.passes = []  # the tokens of each
        self.failures = 0

    def allocated(self):
        return 0

    def capacity(self):
        return FIXED_BYTES + BYTES_PER_TOKEN * self._tokens_that_fit

    def peak_of(self, work):
        work()
        return FIXED_BYTES + BYTES_PER_TOKEN * self.passes[-1]

    def hold(self, learner):
        """Fails a large pass between the layers: in its backward half if it has one, so a gradient is left behind."""
        policy = learner.sharding.policy
        policy.register_forward_pre_hook(lambda _, arguments: self.passes.append(len(arguments[0].tree.ids)))
        learner.model.model.layers[0].register_forward_hook(self._after_layer)

    def _after_layer(self, _layer, _inputs, hidden):
        if hidden.requires_grad:
            hidden.register_hook(self._allocate)
        else:
            self._allocate()

    def _allocate(self, *_):
        if self.passes[-1] > self._tokens_that_fit:
            self.failures += 1
            raise torch.OutOfMemoryError("The card is full.")


def make_model(on_gpu):
    return tiny.make_model(**{"hidden_size": 128, "intermediate_size": 16384, "head_dim": 32} if on_gpu else {})


def make_calls(on_gpu):
    """The samples of two calls. The second is the larger, so memory runs out with a gradient already there."""
    generator = np.random.default_rng(0)
    calls = []
    for count in (3, 640 if on_gpu else 40):
        lengths = generator.integers(15, 45, size=count)
        arrays = [(generator.integers(tiny.BOS, size=length), generator.normal(size=length)) for length in lengths]
        calls.append([Sample(ids, np.arange(len(ids)) >= 5, {"weight": weight}) for ids, weight in arrays])
    return calls


def train(folder):
    config = GRPOConfig(precision="fp32", optim={**ADAM, "tokens_per_micro_batch": 10**6})
    launch = join_ranks(config)
    ranks = launch.ranks
    on_gpu = launch.device.type == "cuda"
    card = Card(TOKENS_THAT_FIT if ranks.rank == ranks.count - 1 else 10**6)
    if not on_gpu:
        patch("grpo.learner.passes.memory_of", return_value=card).start()
    learner = Learner(make_model(on_gpu), config, tokenizer=tiny.make_tokenizer(), max_length=100, launch=launch)
    if not on_gpu:
        card.hold(learner)

    first, second = make_calls(on_gpu)
    learner.forward_backward(first, weighted)
    if on_gpu:  # only now, since compiling the first pass takes memory of its own
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + GPU_ROOM) / total)
    learner.forward_backward(second, weighted)
    logprobs = learner.logprobs(second)
    learner.optim_step()
    gradient = 10 * saved_vectors(learner, folder / "checkpoint")[1]

    card.passes.clear()
    learner.forward_backward(second, weighted)
    outcome = {
        "gradient": gradient,
        "logprobs": torch.cat(logprobs),
        "failures": ranks.all_gather(card.failures),
        "largest_later_pass": ranks.all_gather(max(card.passes, default=0)),
    }
    if ranks.rank == 0:
        torch.save(outcome, folder / "outcome.pt")

    if ranks.count == 1 and not learner.sharding.is_replicated:  # without the trials, memory does run out
        without_trials = patch.object(Trials, "budget", lambda self, samples, wanted, run: wanted)
        with without_trials, pytest.raises(RunError, match="ran out of memory, and under ZeRO or FSDP"):
            learner.forward_backward(second, weighted)


if __name__ == "__main__":
    Policy.head_chunk_bytes = 2**22 if torch.cuda.is_available() else 2**16
    train(Path(sys.argv[1]))
