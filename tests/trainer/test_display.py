"""What the console says of a run."""

from grpo import GRPOConfig
from grpo.trainer.display import Display


def step_line(capsys, earlier, row, **settings):
    Display(earlier, row["step"] - 1, GRPOConfig(**settings)).show_step(row)
    return capsys.readouterr().out.splitlines()[0]


def test_the_step_line_has_each_reward(capsys):
    row = {"step": 1, "reward": 1.25, "rewards/tags/mean": 1.0, "rewards/a{0}/mean": 0.0004, "rewards/x/mean": None}
    row |= {"eval/reward": 0.5, "eval/rewards/tags/mean": 0.5, "eval/rewards/a{0}/mean": 0.0}
    assert step_line(capsys, [], row, max_steps=1) == (
        "step 1/1  reward 1.250 (tags 1.000, a{0} 0.0004, x missing)  held-out reward 0.500 (tags 0.500, a{0} 0.000)"
    )


def test_the_eta_counts_the_evaluations_that_are_left(capsys):
    """Seven steps of 2 s are left, and evaluations of a minute after steps 4, 8 and 10."""
    earlier = [{"step": 0, "eval/reward": 0.5, "time/evaluation": 60.0}]
    row = {"step": 3, "reward": 0.5, "step_time": 2.0}
    assert step_line(capsys, earlier, row, max_steps=10, eval_steps=4).endswith("ETA 0:03:14")
    assert step_line(capsys, earlier, row, max_steps=10).endswith("ETA 0:01:14")
    assert step_line(capsys, [], row, max_steps=10).endswith("ETA 0:00:14")
