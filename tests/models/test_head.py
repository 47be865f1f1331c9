import pytest
import torch

from grpo.models.head import Head
from tests.tiny import make_model


@pytest.mark.parametrize(
    ("kind", "settings", "runs_forward"),
    [
        ("llama", {}, False),
        ("mamba", {}, False),  # which only widens its logits
        ("granite", {"logits_scaling": 1.0}, False),
        ("granite", {}, True),
        ("gemma2", {"final_logit_softcapping": 300.0}, True),
        ("hyperclovax", {"logits_scaling": 3.0}, True),  # multiplies where Granite divides
        ("bert", {"is_decoder": True}, True),  # has a layer before the last
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_logits_are_the_models_own(kind, settings, runs_forward, dtype):
    model = make_model(kind, **settings).to(dtype)
    ids = torch.arange(9)[None]
    hidden = model.base_model(input_ids=ids)[0][0].to(dtype)
    expected = model(input_ids=ids).logits[0]
    head = Head(model)
    assert head(hidden[:0]).shape == (0, expected.shape[1])

    calls = []
    model.base_model.register_forward_hook(lambda *_: calls.append(1))
    assert torch.equal(head(hidden).to(expected.dtype), expected)
    assert bool(calls) == runs_forward
