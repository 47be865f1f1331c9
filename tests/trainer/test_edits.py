"""Weights that the user changes after making the trainer, in a precision where they have masters."""

import pytest
import torch
from torch.profiler import profile
from transformers import TrainerCallback

from grpo.models.checkpoints import StoredPolicy
from tests.ranks.launching import launcher, run
from tests.runs import ROOT, make_trainer

SLOWLY = {"precision": "bf16", "optim": {"learning_rate": 1e-4}}
ON_TWO_RANKS = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from tests.runs import make_trainer
from tests.trainer.test_edits import SLOWLY, Edit

trainer = make_trainer(sys.argv[1], "run", arguments={{"callbacks": [Edit(1)]}}, **SLOWLY)
trainer.train()
assert abs(trainer.model.model.norm.weight[0].item() - 3) < 0.05
"""


class Edit(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == self.step:
            model.model.norm.weight.data[0] = 3


@pytest.mark.parametrize("step", [1, 2], ids=["before an update", "before the checkpoint"])
def test_an_edit_is_kept(tiny_model, step, tmp_path):
    trainer = make_trainer(tiny_model, tmp_path, arguments={"callbacks": [Edit(step)]}, **SLOWLY)
    trainer.train()
    weight = trainer.model.model.norm.weight
    assert weight[0].item() == pytest.approx(3, abs=0.05)
    assert StoredPolicy(str(tmp_path)).load("bf16").model.model.norm.weight.equal(weight.cpu())


def test_looking_for_edits_reads_no_weights_checksum_on_its_own(tiny_model, tmp_path):
    """On a GPU, each scalar that the host reads makes it wait."""
    reads = {}
    for precision in ("fp32", "bf16"):
        layout = make_trainer(tiny_model, tmp_path / precision, precision=precision)._learner.sharding
        with profile() as trace:
            layout.update()
        reads[precision] = sum(event.name in ("aten::item", "aten::equal") for event in trace.events())
    assert reads["bf16"] == reads["fp32"] > 0


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two ranks need two GPUs, or none")
def test_a_callbacks_edit_reaches_every_rank(tiny_model, tmp_path):
    (tmp_path / "script.py").write_text(ON_TWO_RANKS)
    run([*launcher("ddp"), "script.py", tiny_model], tmp_path)
