import pytest

from grpo.models.parity import choose_path
from grpo.models.policy import Policy
from grpo.runtime.errors import UserError
from tests.tiny import make_model, make_policy


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_encoder_is_refused(precision):
    with pytest.raises(UserError, match=r"not causal.*is_decoder false"):
        make_policy(make_model("bert"), precision)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_check_passes_a_causal_model_and_leaves_no_gradient(precision):
    policy = make_policy(make_model("bloom"), precision)
    assert not policy.fast
    assert all(weight.grad is None for weight in policy.parameters())


def test_a_model_with_no_backward_pass_may_be_evaluated_and_not_trained():
    model = make_model("bloom")

    def fail_backward(_module, _inputs, logits):
        if logits.requires_grad:
            logits.register_hook(lambda _: 1 / 0)

    model.lm_head.register_forward_hook(fail_backward)
    assert choose_path(Policy(model), 200, trains=False)
    with pytest.raises(UserError, match=r"own pass over token ids fails.*ZeroDivisionError"):
        choose_path(Policy(model), 200)
