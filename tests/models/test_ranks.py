"""Quantised bases and the richer adapters on two real ranks."""

import pytest
import torch
from safetensors.torch import load_file

from tests.ranks.launching import launcher, make_project, run
from tests.runs import metrics, train

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two ranks need two GPUs, or none"),
]
# A large epsilon keeps Adam from magnifying rounding.
STEADY = {"learning_rate": 0.05, "adam_epsilon": 1.0}


@pytest.mark.parametrize(
    ("kind", "loading", "lora", "optim"),
    [
        ("ddp", {"quantization": "nf4", "added_tokens": ["Question"]}, {}, {"optimizer": "adamw_8bit"}),
        ("zero3", {"added_tokens": ["Question"]}, {"use_dora": True, "modules_to_save": ["norm"]}, {}),
    ],
    ids=["ddp", "zero3"],
)
def test_two_ranks_equal_one_process(tiny_model, kind, loading, lora, optim, tmp_path):
    settings = {"loading": loading, "lora": {"rank": 4, **lora}, "optim": STEADY | optim, "loss": {"beta": 0.1}}
    run([*launcher(kind), *make_project(tmp_path, tiny_model, **settings)], tmp_path)
    train(tiny_model, tmp_path / "alone", **settings)
    folders = tmp_path / "run", tmp_path / "alone"
    found, expected = ([row["grad_norm"] for row in metrics(folder)] for folder in folders)
    assert found == pytest.approx(expected, rel=1e-3)
    found, expected = (load_file(folder / "final/adapter_model.safetensors") for folder in folders)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def test_deepspeed_refuses_a_quantised_base(tiny_model, tmp_path):
    arguments = make_project(tmp_path, tiny_model, loading={"quantization": "nf4"}, lora={"rank": 4})
    assert "cannot be trained under DeepSpeed" in run([*launcher("zero3", 1), *arguments], tmp_path, succeeds=False)
