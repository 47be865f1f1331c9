"""Ranks whose micro-batches have other images, or none, learn what one process does."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.ranks.launching import launcher, make_project, run
from tests.runs import metrics, rollouts, train
from tests.tiny_vision import picture, save_vlm

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("kind", "train_vision"), [("zero3", False), ("fsdp", False), ("ddp", True)])
def test_ranks_with_and_without_images_agree_with_one_process(tmp_path, kind, train_vision):
    model = save_vlm(tmp_path / "base", "qwen3_vl")
    files = [tmp_path / f"{seed}.png" for seed in range(3)]
    for seed, file in enumerate(files):
        file.write_bytes(picture(seed))
    images = [[], files[:1], files[1:], []]
    rows = [{"prompt": f"Question {number}", "images": list(map(str, own))} for number, own in enumerate(images)]
    settings = {
        "max_steps": 3,
        "loading": {"train_vision": train_vision},
        "loss": {"beta": 0.1},
        "optim": {"learning_rate": 1e-3, "tokens_per_micro_batch": 64},
    }
    arguments = make_project(tmp_path, model, **settings)
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    printed = run([*launcher(kind), *arguments], tmp_path)
    assert "plain path" not in printed
    train(model, tmp_path / "alone", rows=rows, **settings)

    assert len(rollouts(tmp_path / "run")) == len(rollouts(tmp_path / "alone"))
    norms = [[row["grad_norm"] for row in metrics(tmp_path / name)] for name in ("run", "alone")]
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)
    found, expected = (load_file(tmp_path / name / "final/model.safetensors") for name in ("run", "alone"))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    assert (tmp_path / "run/final/processor_config.json").exists()
