"""Checks of a finished asynchronous run, from its folder."""

import copy
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, TrainerCallback

from grpo.runtime.run_folder import RunFolder
from tests import tiny
from tests.runs import ROWS, metrics, rollouts
from tests.servers import TEMPERATURE

# One token in sixty stops, so that lengths have a long tail and many responses span a delivery.
LONG_TAILED = {"max_completion_length": 150, "stop_token_ids": [7, 70, 170]}


class Versions(TrainerCallback):
    """Keeps a copy of the model at each version."""

    def __init__(self):
        self.models = {}

    def on_step_begin(self, args, state, control, model, **_):
        self.models[state.global_step] = copy.deepcopy(model).cpu()


def models_by_version(model, folder):
    models, checkpoints = {0: AutoModelForCausalLM.from_pretrained(model)}, RunFolder(folder).checkpoints
    for step in checkpoints.steps():
        models[step] = AutoModelForCausalLM.from_pretrained(model)
        for name, weight in checkpoints.load(step)["learner"]["weights"].items():
            models[step].get_parameter(name.removeprefix("model.")).data = weight
    return models


def assert_every_group_is_accounted_for(folder, rows=ROWS):
    """Group n is the nth prompt handed out, so each run of `len(rows)` ids is an epoch."""
    steps, responses = [row for row in metrics(folder) if row["step"]], rollouts(folder)
    for row in steps:
        assert row["groups/started"] == row["groups/trained"] + row["groups/held"]
    assert steps[-1]["groups/held"] == 0
    assert Counter(one["group_id"] for one in responses) == dict.fromkeys(range(steps[-1]["groups/started"]), 4)
    prompts = {one["group_id"]: one["prompt_id"] for one in responses}
    for start in range(0, len(prompts) - len(rows) + 1, len(rows)):
        assert sorted(prompts[group] for group in range(start, start + len(rows))) == list(range(len(rows)))


@torch.no_grad()
def assert_each_token_is_of_its_version(folder, models):
    for one in rollouts(folder):
        for version in set(one["versions"]):
            expected = tiny.plain_logprobs(models[version], one["prompt_ids"], one["completion_ids"], TEMPERATURE)
            mine = torch.tensor(one["versions"]) == version
            assert torch.tensor(one["logprobs"])[mine].tolist() == pytest.approx(expected[mine].tolist(), abs=1e-3)
