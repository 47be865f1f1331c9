"""Runs the manual's algorithms on a tiny model, and the same in plain transformers."""

import re
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM

import grpo
from grpo import GRPOConfig, Learner
from grpo.runtime.checkpoint import read_checkpoint
from grpo.runtime.config import merge
from tests import tiny
from tests.runs import ROOT

# A large epsilon keeps Adam from magnifying rounding.
ADAM = {"learning_rate": 0.02, "adam_epsilon": 1.0, "max_grad_norm": 0}


def manual_code(name):
    page = (ROOT / "docs/learner.md").read_text()
    return re.search(rf"## {name}\n.*?```python\n(.*?)```", page, re.DOTALL)[1]


def saved_state(learner):
    """The learner's part of a checkpoint, with whole tensors. Under a launcher, call it on rank 0 while it leads."""
    with TemporaryDirectory() as folder:
        learner.save(Path(folder, "saved"))
        return read_checkpoint(Path(folder, "saved"))["learner"]


def saved_vectors(learner, folder):
    """The weights and Adam's momentum, through a checkpoint, so that every rank has them whole."""
    learner.save(folder)
    state = read_checkpoint(folder)["learner"]
    weights = torch.cat([weight.flatten() for weight in state["weights"].values()])
    momentum = torch.cat([moments["exp_avg"].flatten() for moments in state["optimizer"].values()])
    return weights, momentum


def run_example(name, model, folder):
    """Returns what it sampled at each step, its first gradient, and the model that it saved."""
    sampled, gradients = [], []

    class Watched(Learner):
        def __init__(self, _, config):
            settings = {"precision": "fp32", "optim": ADAM, "rollout": {"engine": "local"}}
            super().__init__(model, GRPOConfig(**merge(config.model_dump(), settings)), max_length=200)

        def sample(self, prompts, n):
            groups = super().sample(prompts, n)
            responses = [one for group in groups for one in group]
            sampled.append([(one.sequences[0].prompt_ids.tolist(), one.completion_ids.tolist()) for one in responses])
            return groups

        def optim_step(self):
            result = super().optim_step()
            if self.steps == 1:  # Adam's momentum is then a tenth of the gradient
                gradients.append(10 * saved_vectors(self, folder / name)[1])
            return result

    with chdir(folder), patch.object(grpo, "Learner", Watched, create=True):
        exec(manual_code(name), {})
    trained = AutoModelForCausalLM.from_pretrained(folder / "runs" / name.lower())
    return {"sampled": sampled, "gradient": gradients[0], "weights": as_vector(trained)}


def as_vector(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def plain_reinforce(model, _, responses):
    decode = tiny.make_tokenizer().decode
    rewards = torch.tensor([-len(decode(ids, skip_special_tokens=True)) / 100 for _, ids in responses])
    totals = torch.stack([tiny.plain_logprobs(model, prompt, ids).sum() for prompt, ids in responses])
    return -((rewards - rewards.mean()) * totals).mean()


def plain_dpo(model, reference, _):
    encode = tiny.make_tokenizer().encode
    pairs = eval(re.search(r"PAIRS = (\[.*?\n\])", manual_code("DPO"), re.DOTALL)[1])
    losses = []
    for prompt, *answers in pairs:
        prompt_ids = encode(f"<s>user:{prompt}<end>assistant:", add_special_tokens=False)
        chosen, rejected = (
            tiny.plain_logprobs(model, prompt_ids, ids).sum()
            - tiny.plain_logprobs(reference, prompt_ids, ids).sum().detach()
            for ids in (encode(f"{answer}</s>", add_special_tokens=False) for answer in answers)
        )
        losses.append(-torch.sigmoid(0.1 * (chosen - rejected)).log())
    return torch.stack(losses).mean()


PLAIN_LOSSES = {"REINFORCE": plain_reinforce, "DPO": plain_dpo}


def assert_equals_plain_transformers(name, model_folder, outcome):
    model, start = (AutoModelForCausalLM.from_pretrained(model_folder) for _ in range(2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=ADAM["learning_rate"], eps=1.0, weight_decay=0)
    for step, responses in enumerate(outcome["sampled"] or [None] * 4):
        PLAIN_LOSSES[name](model, start, responses).backward()
        if step == 0:
            gradient = torch.cat([weight.grad.flatten() for weight in model.parameters()])
            assert tiny.relative_error(outcome["gradient"], gradient) < 1e-5
        optimizer.step()
        optimizer.zero_grad()
    assert step == 3
    origin = as_vector(start)
    assert tiny.relative_error(outcome["weights"] - origin, as_vector(model) - origin) < 1e-3
