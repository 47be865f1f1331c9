"""Compares the learner and the local engine with a model's own forward pass over one unpadded sequence at a time."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from grpo.coverage.results import Errors
from grpo.coverage.sizes import VOCABULARY, WINDOW
from grpo.learner.learner import Learner
from grpo.records import Ids, Sample
from grpo.rollout.engines.interface import Generation, Request, SamplingParams
from grpo.rollout.engines.local.decoding import Decoding

LONGEST_SEQUENCE = 2 * WINDOW
_PAD = 0  # a model may sample it, and some models treat it apart
_FIRST_ORDINARY_ID = 3  # after PAD, BOS and EOS
_SAMPLING = SamplingParams(max_tokens=4)


def compare(learner: Learner, reference: Any) -> Errors:
    """`reference` is another copy of the learner's model, which nothing of ours has touched."""
    samples = _branching_samples()
    found = _train(learner, samples)
    expected = _own_scored_logprobs(reference, samples)
    slopes = torch.cat([torch.as_tensor(sample.arrays["slope"][sample.loss_mask]) for sample in samples])
    (slopes * expected).sum().backward()
    return Errors(
        logprobs=_largest(found - expected),
        gradient=_gradient_error(learner.model, reference),
        sampled_logprobs=_largest(_sampling_differences(learner, reference)),
    )


def rounding_ratio(learner: Learner, reference: Any, rounded: Any) -> float:
    """How far a learner in bf16 is from the fp32 `reference`, as a multiple of how far the model's own bf16 pass is.

    It takes medians, since rounding changes a few tokens' experts. A gradient that is not finite counts as infinite.
    """
    samples = _branching_samples()
    trained = _train(learner, samples)
    gradients = [weight.grad for weight in learner.model.parameters() if weight.grad is not None]
    if not all(gradient.isfinite().all() for gradient in gradients):
        return math.inf
    with torch.no_grad():
        expected = _own_scored_logprobs(reference, samples)
        own = _median(_own_scored_logprobs(rounded, samples) - expected)
    return max(_median(trained - expected), _median(_sampling_differences(learner, reference))) / own


@torch.no_grad()
def lookahead(model: Any) -> float:
    """How far the tokens that follow move the model's own log-probs. In a causal model they do not."""
    ids = _RandomIds(seed=1)
    start = ids.take(WINDOW + 19)
    first = _own_distributions(model, np.concatenate([start, ids.take(20)]))
    second = _own_distributions(model, np.concatenate([start, ids.take(20)]))
    return _largest((first - second)[: len(start)])


def _train(learner: Learner, samples: list[Sample]) -> Tensor:
    """Leaves the gradient of the log-probs, each times its slope, on the weights. Returns the log-probs."""
    result = learner.forward_backward(samples, lambda logprobs, slope: slope * logprobs)
    return torch.cat(list(result.logprobs)).cpu()


def _branching_samples() -> list[Sample]:
    """A tree that forks after the window, again two tokens later, and near its root. One sample has a root apart."""
    ids = _RandomIds(seed=2)
    trunk = ids.take(WINDOW + 39)
    trunk[WINDOW] = _PAD
    samples = []
    for shared, added in [(len(trunk), 0), (WINDOW + 13, 17), (WINDOW + 15, 5), (2, 19), (0, 7)]:
        branch = np.concatenate([trunk[:shared], ids.take(added)])
        loss_mask = np.arange(len(branch)) >= max(1, len(branch) - 30)
        slopes = np.random.default_rng(added).standard_normal(len(branch), np.float32)
        samples.append(Sample(branch, loss_mask, {"slope": slopes}))
    return samples


def _gradient_error(model: Any, reference: Any) -> float:
    """Pairs the weights by their values, since a checkpoint's names change when only a part of it is loaded."""
    found = {_fingerprint(weight): weight.grad.cpu() for weight in model.parameters() if weight.grad is not None}
    expected = {_fingerprint(weight): weight.grad for weight in reference.parameters() if weight.grad is not None}
    # Some gradients are zero but for rounding, such as that of the keys' bias.
    floor = 0.01 * max(gradient.norm().item() for gradient in expected.values())
    errors = []
    for weight in found.keys() | expected.keys():
        own = expected.get(weight, torch.zeros(()))
        errors.append((found.get(weight, 0) - own).norm() / own.norm().clamp(min=floor))
    return _largest(torch.stack(errors))


def _fingerprint(weight: Tensor) -> bytes:
    return weight.detach().float().cpu().numpy().tobytes()


@torch.no_grad()
def _sampling_differences(learner: Learner, reference: Any) -> Tensor:
    """Samples from prompts of uneven length, one of them twice, and then a second turn of two of the responses."""
    ids = _RandomIds(seed=3)
    lead = ids.take(9)
    lead[4] = _PAD
    short, medium, long = (np.concatenate([lead, ids.take(size)]) for size in (2, WINDOW - 11, WINDOW + 18))
    decoding = Decoding(learner.sharding.policy, learner.tokenizer)
    first_turns = _sample(decoding, [short, medium, long, long])
    replies = [np.concatenate([turn.ids, ids.take(6)]) for turn in first_turns[1:3]]
    second_turns = _sample(decoding, replies)
    differences = []
    for turn in first_turns + second_turns:
        expected = _own_logprobs(reference, turn.ids)[-_SAMPLING.max_tokens :]
        differences.append(torch.from_numpy(turn.logprobs) - expected)
    return torch.cat(differences)


class _Turn(NamedTuple):
    """A prompt and the response that was sampled for it."""

    ids: Ids  # of both
    logprobs: Any  # of the response


def _sample(decoding: Decoding, prompts: list[Ids]) -> list[_Turn]:
    requests = {number: Request(prompt, _SAMPLING, seed=number) for number, prompt in enumerate(prompts)}
    finished: dict[int, Generation] = decoding.advance(requests, version=0)
    while len(finished) < len(requests):
        finished |= decoding.advance({}, version=0)
    return [
        _Turn(np.concatenate([prompt, finished[number].ids]), finished[number].logprobs)
        for number, prompt in enumerate(prompts)
    ]


def _own_scored_logprobs(model: Any, samples: list[Sample]) -> Tensor:
    return torch.cat([_own_logprobs(model, sample.ids)[sample.loss_mask[1:]] for sample in samples])


def _own_logprobs(model: Any, ids: Ids) -> Tensor:
    """Of each id but the first."""
    targets = torch.as_tensor(ids[1:], dtype=torch.long)
    return _own_distributions(model, ids[:-1]).gather(1, targets[:, None])[:, 0]


def _own_distributions(model: Any, ids: Ids) -> Tensor:
    """[len(ids), vocabulary] log-probs of the token after each."""
    inputs = torch.as_tensor(ids, dtype=torch.long)[None]
    logits = model(input_ids=inputs, attention_mask=torch.ones_like(inputs), use_cache=False).logits
    return logits[0].float().log_softmax(-1)


class _RandomIds:
    """A source of ids that never repeats one. Repeats would tie in sparse attention, which breaks ties by chance."""

    def __init__(self, seed: int) -> None:
        self._unused = np.random.default_rng(seed).permutation(
            np.arange(_FIRST_ORDINARY_ID, VOCABULARY, dtype=np.int32)
        )

    def take(self, count: int) -> Ids:
        taken, self._unused = np.split(self._unused, [count])
        return taken


def _largest(differences: Tensor) -> float:
    return differences.abs().max().item() if differences.isfinite().all() else math.inf


def _median(differences: Tensor) -> float:
    return differences.abs().median().item() if differences.isfinite().all() else math.inf
