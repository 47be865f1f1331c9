import pytest
import torch

from grpo.models.experts import products
from grpo.models.experts.layer import ExpertLayer
from grpo.runtime.errors import RunError
from tests.tiny import make_model, make_policy


def test_experts_that_differ_from_the_models_own_stop_the_run(monkeypatch):
    monkeypatch.setattr(ExpertLayer, "_as_stack", lambda _, weight: weight.flip(0))
    with pytest.raises(RunError, match=r"The experts fail their check on cpu\. Its result is off"):
        make_policy(make_model("qwen3_moe"), "bf16")


def test_a_wrong_gradient_for_an_idle_expert_stops_the_run(monkeypatch):
    grouped_mm = products._grouped_mm

    def unwritten(left, right, ends):
        result = grouped_mm(left, right, ends)
        return result.masked_fill(result == 0, 1.0)

    monkeypatch.setattr(products, "_grouped_mm", unwritten)
    with pytest.raises(RunError, match="grouped product's gradient is off"):
        make_policy(make_model("qwen3_moe"))


def test_the_gradient_of_rank_one_is_laid_out_by_column():
    """CUDA's kernel asserts otherwise, unless every expert has a multiple of 8 rows."""
    assert products._aligned(torch.zeros(50, 1, dtype=torch.bfloat16).T).stride() == (1, 8)
