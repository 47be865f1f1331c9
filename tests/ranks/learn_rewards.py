"""What each rank runs for `test_reward_models`: one update of each case, between two saves of its model."""

import json
import sys
from pathlib import Path

import torch

from tests.learner.examples import saved_vectors
from tests.reward_models import start

if __name__ == "__main__":
    for case in json.loads(Path(sys.argv[1]).read_text()):
        folder = Path(case["folder"])
        objective, learner, examples = start(folder / "base", folder / "rows.jsonl", **case["settings"])
        learner.save_model(folder / "before")
        learner.forward_backward(*objective.batch(examples))
        learner.optim_step()
        _, momentum = saved_vectors(learner, folder / "checkpoint")
        scores = learner.scores(objective.batch(examples)[0])
        learner.save_model(folder / "after")
        if learner.rank == 0:  # after one update, Adam's momentum is a tenth of the gradient
            results = {"gradient": 10 * momentum, "scores": scores, "strategy": learner.sharding.name}
            torch.save(results, folder / "results.pt")
