import json

import pytest

from grpo.cli import main
from tests.runs import ROOT, metrics

# Each data set's columns that its recipe reads, and the rewards that it logs.
RECIPES = {
    "dapo": (("prompt", "solution"), ["accuracy", "length_penalty"]),
    "dr_grpo": (("problem", "answer"), ["math_answer"]),
    "open_r1": (("problem", "answer"), ["math_answer", "format_check", "tag_count"]),
}
SHRUNK = (
    "--max_steps 2 --precision fp32 --scoring.workers 0 --data.subset null --data.eval_split null "
    "--rollout.group_size 2 --rollout.prompts_per_step 2 --rollout.max_completion_length 4 --rollout.max_resamples 2 "
    "--rollout.engine local --optim.num_mini_batches 2 --data.max_prompt_length 512"
)


@pytest.mark.parametrize("name", RECIPES)
def test_it_runs_shrunk(name, tiny_model, tmp_path):
    (question, answer), rewards = RECIPES[name]
    rows = [json.dumps({question: f"What is {number} + 1?", answer: str(number + 1)}) for number in range(4)]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    flags = f"--model {tiny_model} --data.path {tmp_path}/rows.jsonl --output_dir {tmp_path}/run {SHRUNK}"
    assert main(["train", "--config", str(ROOT / f"recipes/{name}.yaml"), *flags.split()]) == 0
    last = metrics(tmp_path / "run")[-1]
    assert last["step"] == 2
    assert all(last[f"rewards/{reward}/mean"] is not None for reward in rewards)
    assert (last["groups/dropped/filtered"] > 0) == (name == "dapo")
