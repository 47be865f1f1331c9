"""Two responses, with every value worked out by hand from the papers' formulas.

Response 0: advantage +2, token ratios 1.5 and 1.0. Response 1: advantage -1, token ratios 0.5, 1.1 and 2.0.
Ratios are clipped to [0.8, 1.28].
"""

import math

import pytest
import torch

from grpo.algorithms.config import LossConfig
from grpo.algorithms.losses import Tokens, Totals, policy_loss

RATIOS = [1.5, 1.0, 0.5, 1.1, 2.0]
LOGPROBS = [-1.0, -2.0, -3.0, -4.0, -5.0]
TOTALS = Totals(tokens=5, responses=2, max_completion_length=10)

# min(r A, clip(r) A) is 2.56 and 2.0; then -0.8, -1.1 and -2.0. Where unclipped, its slope in log p is r A.
FIRST, SECOND = 2.56 + 2.0, -0.8 - 1.1 - 2.0
SLOPES = [0, 2.0, 0, -1.1, -2.0]
# GSPO's ratios are 1.5^(1/2) and 1.1^(1/3), both inside the range.
S0, S1 = 1.5 ** (1 / 2), 1.1 ** (1 / 3)
# CISPO's clipped ratios times the advantages.
WEIGHTS = [2.56, 2.0, -0.8, -1.1, -1.28]
EXPECTED = {
    "grpo": (-(FIRST / 2 + SECOND / 3) / 2, [0, -2.0 / 4, 0, 1.1 / 6, 2.0 / 6]),
    "dapo": (-(FIRST + SECOND) / 5, [-slope / 5 for slope in SLOPES]),
    "dr_grpo": (-(FIRST + SECOND) / 20, [-slope / 20 for slope in SLOPES]),
    "gspo": (-(2 * S0 - S1) / 2, [-2 * S0 / 4] * 2 + [S1 / 6] * 3),
    "cispo": (-(-2.56 - 4.0 + 2.4 + 4.4 + 6.4) / 5, [-weight / 5 for weight in WEIGHTS]),
}


def evaluate(ratios=RATIOS, old_over_sampler=(1,) * 5, reference=None, **settings):
    logprobs = torch.tensor(LOGPROBS, requires_grad=True)
    old = logprobs.detach() - torch.tensor(ratios).log()
    tokens = Tokens(
        logprobs=logprobs,
        entropy=torch.tensor([1.0, 2.0, 3.0, 4.0, 10.0]),
        old=old,
        sampler=old - torch.tensor(old_over_sampler).log(),
        reference=reference,
        advantages=torch.tensor([2.0, 2.0, -1.0, -1.0, -1.0]),
        sequence=torch.tensor([0, 0, 1, 1, 1]),
        length=torch.tensor([2, 2, 3, 3, 3]),
    )
    losses, figures = policy_loss(tokens, TOTALS, LossConfig(**{"epsilon_high": 0.28, **settings}))
    loss = losses.sum()
    loss.backward()
    return loss.item(), logprobs.grad.tolist(), figures


@pytest.mark.parametrize("kind", EXPECTED)
def test_value_and_gradient(kind):
    loss, gradient, _ = evaluate(type=kind)
    assert loss == pytest.approx(EXPECTED[kind][0], abs=1e-6)
    assert gradient == pytest.approx(EXPECTED[kind][1], abs=1e-6)


def test_clipping_is_symmetric_by_default_and_counted():
    loss, _, figures = evaluate(epsilon_high=None)
    assert loss == pytest.approx(-(2.4 + 2.0 + SECOND) / 5, abs=1e-6)
    assert figures["clip_ratio/region_mean"].tolist() == [True, False, True, False, False]


def test_gspo_clips_whole_responses():
    loss, gradient, _ = evaluate(type="gspo", epsilon_high=0.1)
    assert loss == pytest.approx(-(2 * 1.1 - S1) / 2, abs=1e-6)
    assert gradient == pytest.approx([0, 0] + [S1 / 6] * 3, abs=1e-6)


def test_the_sampler_weight_multiplies_once_and_is_capped():
    loss, gradient, figures = evaluate([1.0] * 5, old_over_sampler=[0.5, 1.5, 1.0, 1.0, 7.0])
    assert figures["sampling/importance_truncated"].tolist() == [False] * 4 + [True]
    assert loss == pytest.approx(-(1 + 3 - 1 - 1 - 2) / 5, abs=1e-6)
    assert gradient == pytest.approx([-1 / 5, -3 / 5, 1 / 5, 1 / 5, 2 / 5], abs=1e-6)


@pytest.mark.parametrize(("kind", "share"), [("grpo", 1 / 4), ("dapo", 1 / 5), ("dr_grpo", 1 / 20)])
def test_kl_term(kind, share):
    # The reference gives the first token twice the probability: 2 - log 2 - 1, with slope 1 - 2.
    loss, gradient, _ = evaluate(reference=torch.tensor([-1 + math.log(2), *LOGPROBS[1:]]), type=kind, beta=0.1)
    assert loss == pytest.approx(EXPECTED[kind][0] + 0.1 * share * (1 - math.log(2)), abs=1e-6)
    assert gradient == pytest.approx([-0.1 * share, *EXPECTED[kind][1][1:]], abs=1e-6)


def test_entropy_bonus():
    assert evaluate(entropy_coef=0.01)[0] == pytest.approx(EXPECTED["dapo"][0] - 0.01 * 4, abs=1e-6)


def test_without_a_cap_there_is_no_sampler_weight():
    loss, gradient, figures = evaluate(old_over_sampler=[0.5, 1.5, 1.0, 1.0, 7.0], importance_cap=None)
    assert [loss, *gradient] == pytest.approx([EXPECTED["dapo"][0], *EXPECTED["dapo"][1]], abs=1e-6)
    assert not figures["sampling/importance_truncated"].any()


@pytest.mark.parametrize("kind", ["dapo", "cispo"])
def test_any_loss_can_take_one_ratio_for_a_response(kind):
    gradient = evaluate(type=kind, importance_sampling_level="sequence")[1]
    assert gradient == pytest.approx([-2 * S0 / 5] * 2 + [S1 / 5] * 3, abs=1e-6)


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_the_corrected_kl_term_takes_the_tokens_own_ratio(level):
    # r (q - log q - 1) at r = 1.5 and q = ref / p = 2. Its slope in log p is r (q - log q - 1 + 1 - q) = -r log q.
    reference, settings = torch.tensor([-1 + math.log(2), *LOGPROBS[1:]]), {"importance_sampling_level": level}
    loss, gradient, _ = evaluate(reference=reference, beta=0.1, use_bias_correction_kl=True, **settings)
    plain, (first, *rest), _ = evaluate(**settings)
    assert loss == pytest.approx(plain + 0.1 / 5 * 1.5 * (1 - math.log(2)), abs=1e-6)
    assert gradient == pytest.approx([first - 0.1 / 5 * 1.5 * math.log(2), *rest], abs=1e-6)
