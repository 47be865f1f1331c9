"""A pass in fp32 over weights in half precision."""

import copy

import numpy as np
import torch

from grpo.models import widening
from grpo.models.packing import MicroBatch
from grpo.models.policy import Policy
from tests import tiny


def test_large_matrices_are_widened_by_blocks_with_the_same_result(monkeypatch):
    monkeypatch.setattr(widening, "_BLOCK_ELEMENTS", 700)
    model = tiny.make_model(mlp_bias=True)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    prompt, ids = np.arange(5), np.arange(10, 20)
    expected = tiny.plain_logprobs(copy.deepcopy(model).float(), prompt, ids).detach()
    found = widening.fp32_logprobs(Policy(model, "bf16"), MicroBatch([0], [tiny.make_sample(prompt, ids)]))
    torch.testing.assert_close(found, expected)
