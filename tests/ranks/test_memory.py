"""Real ranks, one of which has too little memory for the budget, against a plain loop over one sample at a time."""

import sys
from functools import cache

import pytest
import torch

from tests import tiny
from tests.learner.mishaps import plain_scores, weighted
from tests.ranks.launching import ACCELERATE, launcher, run
from tests.ranks.short_of_memory import TOKENS_THAT_FIT, make_calls, make_model
from tests.runs import ROOT

REPEATED = "ran out of memory, and is repeated"
TRIED = "Trial passes show room for"

on_cpus = pytest.mark.skipif(torch.cuda.is_available(), reason="the ranks would take the GPUs")


@cache
def plain_update(device):
    """The gradient of both calls, and the log-probs of the second."""
    on_gpu = device == "cuda"
    model = make_model(on_gpu).to(device)
    for samples in make_calls(on_gpu):
        logprobs = []
        for sample in samples:
            logprobs.append(plain_scores(model, sample)[0])
            weight = torch.tensor(sample.arrays["weight"][sample.loss_mask], device=device)
            weighted(logprobs[-1], weight).sum().backward()
    return tiny.take_gradient(model).cpu(), torch.cat(logprobs).detach().cpu()


def train(start, folder, tolerance):
    """Checks the results against the plain loop's. Returns what was printed, and the outcome."""
    printed = run([*start, "-m", "tests.ranks.short_of_memory", folder], ROOT)
    outcome = torch.load(folder / "outcome.pt")
    gradient, logprobs = plain_update("cuda" if torch.cuda.is_available() else "cpu")
    assert tiny.relative_error(outcome["gradient"], gradient) < tolerance
    assert tiny.relative_error(outcome["logprobs"], logprobs) < tolerance
    return printed, outcome


@on_cpus
def test_under_ddp_the_rank_that_ran_out_repeats_its_share_and_all_lower_the_budget(tmp_path):
    printed, outcome = train(launcher("ddp"), tmp_path, 1e-5)
    assert REPEATED in printed
    assert outcome["failures"] == [0, 2]  # at about 560 tokens, and at 280
    assert all(TOKENS_THAT_FIT / 2 < tokens <= TOKENS_THAT_FIT for tokens in outcome["largest_later_pass"])


@on_cpus
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["zero2", "zero3", "fsdp"])
def test_sharded_ranks_all_lower_the_budget_before_any_runs_out(kind, tmp_path):
    printed, outcome = train(launcher(kind), tmp_path, 1e-5)
    assert TRIED in printed
    assert outcome["failures"] == [0, 0]
    assert all(TOKENS_THAT_FIT / 3 < tokens <= TOKENS_THAT_FIT for tokens in outcome["largest_later_pass"])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("file", [None, "zero3", "fsdp"])
def test_a_real_limit_on_cuda_memory_changes_only_the_budget(file, tmp_path):
    one_rank = [ACCELERATE, "launch", "--config_file", ROOT / f"launch/{file}.yaml", "--num_processes=1"]
    printed, _ = train(one_rank if file else [sys.executable], tmp_path, 1e-3)
    assert (TRIED in printed, REPEATED in printed) == (bool(file), not file)
