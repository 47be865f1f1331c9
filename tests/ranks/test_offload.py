import pytest

from tests.ranks.launching import launcher, run
from tests.runs import ROOT

# Rank 0 has the ranks move as a fleet does.
SCRIPT = """

import sys
from grpo.models.offload import Room
from tests.learner.test_offload import are_equal, backward, make_learner, values

outcomes = []
for room in (Room("nothing"), Room("layers", ranks=(0, 1)), Room("layers", ranks=(1,))):
    learner = make_learner(sys.argv[1])
    tenant = learner.engine.policy.tenant
    for _ in range(2):
        learner._lead(lambda: tenant.make_room(room))
        assert (tenant.own.moved_bytes > 0) == (room.move == "layers" and learner.rank in room.ranks)
        learner._lead(tenant.come_back)
        assert tenant.own.moved_bytes == 0
        backward(learner)
        learner.optim_step()
    outcomes.append(values(learner))
assert are_equal(outcomes[0], outcomes[1]) and are_equal(outcomes[0], outcomes[2])
print("rank", learner.rank, "is the same")
"""


@pytest.mark.slow
def test_the_ranks_that_share_their_gpu_move_and_train_as_before(movable_model, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (tmp_path / "move.py").write_text(SCRIPT)
    shown = run([*launcher("ddp"), "move.py", movable_model], tmp_path)
    assert shown.count("is the same") == 2
