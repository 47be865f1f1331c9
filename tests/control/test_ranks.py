"""Real ranks, started as a user starts them."""

import json
import os

import pytest
import torch

from grpo.runtime.checkpoint import Checkpoints
from tests.control.envs import assert_same_state, replay_rows
from tests.ranks.launching import launcher, run
from tests.runs import ROOT, metrics

pytestmark = pytest.mark.slow


def test_two_ranks_train_one_policy_from_their_own_environments(tmp_path):
    run([*launcher("ddp"), "-m", "tests.control.rank"], tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
    first, second = ranks = [torch.load(tmp_path / f"rank-{rank}.pt") for rank in (0, 1)]
    for part in ("networks", "optimizers"):
        assert_same_state(first["trained"][part], second["trained"][part])
    rows = [torch.tensor(replay_rows(rank["trained"])) for rank in ranks]
    assert (rows[0][:, :5] != rows[1][:, :5])[3:].all()
    torch.testing.assert_close(first["trained"]["networks"]["policy.normalizer.mean"][0], torch.cat(rows)[:, 0].mean())
    torch.testing.assert_close(
        first["together"], [(a + b) / 2 for a, b in zip(first["alone"], second["alone"], strict=True)]
    )

    assert [row["step"] for row in metrics(tmp_path / "run")] == [4 * 3 * 2, 8 * 3 * 2, 10 * 3 * 2]
    assert [(rank["saves"], rank["iteration"]) for rank in ranks] == [(2 * 2, 10), (0, 10)]  # two files a save
    for rank in ranks:
        for part in ("networks", "optimizers", "replay"):
            assert_same_state(rank["resumed"][part], rank["trained"][part])


def test_the_command_runs_and_resumes_on_two_ranks(tmp_path):
    flags = "--env Pendulum-v1 --output_dir run --algorithm.learning_starts 5 --eval_episodes 1 --resume --total_steps"
    states = []
    for total in (20, 30):
        run([*launcher("ddp"), "-m", "grpo", "sac", *flags.split(), total], tmp_path)
        states.append(Checkpoints(tmp_path / "run/checkpoints").load(total)["loop"])
    assert [(row["step"], row["iteration"]) for row in metrics(tmp_path / "run")] == [(0, 0), (20, 10), (30, 15)]
    assert json.loads((tmp_path / "run/run.json").read_text())["world_size"] == 2
    before, after = states
    (second_before,), (second_after,) = before["other_replays"], after["other_replays"]
    assert second_after["rows"][:10].equal(second_before["rows"])
    assert not second_after["rows"][0].equal(after["algorithm"]["replay"]["rows"][0])
