"""What each rank runs in `test_ranks.py`. It writes what it saw to `rank-N.pt`."""

import os
from unittest.mock import patch

import torch

from grpo.control import SAC, OffPolicyRunner
from grpo.runtime.files import written_aside
from tests.control.envs import SMALL, Reach

rank = int(os.environ["RANK"])
torch.manual_seed(rank)
config = {"algorithm": SMALL, "obs_groups": {"critic": ["policy", "wind"]}, "log_interval": 4, "save_interval": 5}
runner = OffPolicyRunner(Reach(3, seed=rank), config, "run")
with patch("grpo.control.model_files.written_aside", wraps=written_aside) as save:
    runner.learn(10)
resumed = OffPolicyRunner(Reach(3, seed=rank), config, "run")
resumed.load("run/model_10.pt")


def gradients(place):
    """Of one update of the critics, on this rank's own terminal transition."""
    torch.manual_seed(0)
    sac = SAC(
        1,
        None,
        1,
        1,
        "cpu",
        place,
        **SMALL | {"learning_starts": 0, "normalize_observations": False, "networks": "plain"},
    )
    one = torch.ones(1, 1)
    sac.store_transition(one * rank, one / 2, one * (3 - 5 * rank), one, one, one * 0)
    sac.update()
    return [weight.grad for weight in sac._learner.critics.weights]


seen = {
    "trained": runner.alg.state_dict(),
    "resumed": resumed.alg.state_dict(),
    "iteration": runner.current_learning_iteration,
    "saves": save.call_count,
    "alone": gradients(None),
    "together": gradients({"global_rank": rank, "local_rank": rank, "world_size": 2}),
}
torch.save(seen, f"rank-{rank}.pt")
