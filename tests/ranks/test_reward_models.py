"""A reward model on real ranks, against plain transformers."""

import json

import pytest
import torch

from grpo.runtime.config import merge
from tests import tiny
from tests.ranks.launching import launcher, run
from tests.reward_models import (
    PAIRS,
    SCORED,
    load_plainly,
    plain_loss,
    plain_scores,
    save_language_model,
    write_rows,
)
from tests.runs import ROOT

pytestmark = pytest.mark.slow

OPTIM = {"learning_rate": 0.01, "max_grad_norm": 0, "tokens_per_micro_batch": 150}
# For each: the kind of model, the rows, and the settings.
CASES = {
    "pairs": ("llama", PAIRS, {}),
    "a rank with no example": ("llama", SCORED[:1], {}),
    "an adapter on a hybrid": ("qwen3_5_text", SCORED, {"lora": {"rank": 4}}),
    "lists of unlike sizes on the plain path": ("bloom", SCORED, {}),
    "bf16": ("llama", PAIRS, {"precision": "bf16"}),
}


@pytest.fixture(scope="module", params=["ddp", "zero3", "fsdp"])
def learned(request, tmp_path_factory):
    """Each case's folder."""
    if torch.cuda.device_count() == 1:
        pytest.skip("needs 2 GPUs, or none")
    root = tmp_path_factory.mktemp(request.param)
    folders = {name: root / str(number) for number, name in enumerate(CASES)}
    cases = []
    for name, (kind, rows, settings) in CASES.items():
        save_language_model(folders[name] / "base", kind)
        write_rows(folders[name] / "rows.jsonl", rows)
        cases.append({"folder": str(folders[name]), "settings": merge({"optim": OPTIM}, settings)})
    (root / "cases.json").write_text(json.dumps(cases))
    run([*launcher(request.param), "-m", "tests.ranks.learn_rewards", root / "cases.json"], ROOT)
    strategy = {"ddp": "DDP", "zero3": "ZeRO-3", "fsdp": "FSDP2"}[request.param]
    assert torch.load(folders["pairs"] / "results.pt")["strategy"] == strategy
    return folders


@pytest.mark.parametrize("case", CASES)
def test_the_gradient_and_the_saved_models_scores_are_those_of_plain_transformers(learned, case):
    folder = learned[case]
    rows = CASES[case][1]
    tolerance = 0.05 if case == "bf16" else 5e-5
    results = torch.load(folder / "results.pt")
    model, tokenizer = load_plainly(folder / "before", dtype=torch.float32)
    plain_loss(model, tokenizer, rows).backward()
    assert tiny.relative_error(results["gradient"], tiny.take_gradient(model)) < tolerance
    scores = plain_scores(*load_plainly(folder / "after", dtype=torch.float32), rows)
    assert tiny.relative_error(results["scores"], scores) < tolerance
