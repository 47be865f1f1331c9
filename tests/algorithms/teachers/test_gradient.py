"""Distillation's update, against its formula in plain transformers."""

import copy
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from grpo import GRPOConfig, Learner
from grpo.algorithms.grpo import GRPO
from grpo.algorithms.teachers.plan import plan_teacher
from grpo.models.inspection import inspect_model
from grpo.models.policy import Policy
from grpo.runtime.errors import RunError
from grpo.runtime.ranks import Ranks
from tests import branching, tiny
from tests.algorithms.teachers.examples import plain_distillation, save_teacher
from tests.algorithms.test_grpo import as_groups, changed, gradient_of_step, make_groups
from tests.tiny import make_model, make_sample, plain_logprobs, relative_error

FLAT = [[1, 1, 1]] * 4


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_teacher(tmp_path_factory.mktemp("teacher"))


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def open_teacher(config, student, precision="fp32", device="cpu"):
    source = inspect_model(student, tiny.make_tokenizer())
    plan = plan_teacher(config.loss, config.rollout, config.loading, source, precision, longest=200)
    return plan.open(Ranks(), torch.device(device))


def make_distiller(student, teacher, rollout=None, optim=None, **loss):
    """The made-up responses have no true sampler, so there is no importance weight."""
    config = GRPOConfig(
        loss={"teacher": teacher, "importance_cap": None, **loss},
        precision="fp32",
        optim={"learning_rate": 0, **(optim or {})},
        rollout={"max_completion_length": 64, **(rollout or {})},
    )
    learner = Learner(student, config, tokenizer=tiny.make_tokenizer(), max_length=200)
    opened = open_teacher(config, student, device=student.device)
    return GRPO(learner, config.loss, is_truncated=bool(config.rollout.top_k), teacher=opened)


def responses_of(groups):
    scored = [one for group in groups for one in group.trajectories if one.advantage is not None]
    return [(own.prompt_ids, own.ids, own.loss_mask, one.advantage) for one in scored for own in one.sequences]


def assert_follows_formula(grpo, student, teacher, groups, **formula):
    loss, kl = plain_distillation(student, load(teacher).to(student.device), responses_of(groups), **formula)
    loss.backward()
    expected = tiny.take_gradient(student)
    gradient, figures = gradient_of_step(grpo, groups)
    assert relative_error(gradient, expected) < 1e-5
    assert figures["teacher/kl"] == pytest.approx(kl, abs=1e-5)


@pytest.mark.parametrize(
    ("rollout", "loss", "formula"),
    [
        ({}, {}, {}),
        ({}, {"teacher_weight": 0.3}, {"weight": 0.3}),
        ({"temperature": 0.6}, {}, {"temperature": 0.6}),
        ({"temperature": 0.6}, {"teacher_temperature": 1.5}, {"temperature": 0.6, "teacher_temperature": 1.5}),
        ({"temperature": 0.6, "top_k": 200}, {}, {"temperature": 0.6}),
        ({}, {"type": "cispo"}, {}),
        ({}, {"importance_sampling_level": "sequence"}, {}),
    ],
)
def test_the_gradient_is_the_formulas_beside_rewards_and_in_flat_groups(teacher, rollout, loss, formula):
    student = make_model()
    grpo = make_distiller(student, teacher, rollout, **loss)
    assert grpo.teacher.policy.fast
    for groups in (make_groups(student), make_groups(student, FLAT)):
        assert_follows_formula(grpo, student, teacher, groups, **formula)


@pytest.mark.parametrize("kind", ["mamba", "qwen3_moe", "qwen3_5_text"])
def test_any_architecture_can_teach(kind, tmp_path):
    student = make_model()
    teacher = save_teacher(tmp_path, kind)
    grpo = make_distiller(student, teacher)
    assert grpo.teacher.policy.fast == (kind != "mamba")
    assert_follows_formula(grpo, student, teacher, make_groups(student))


def test_the_teacher_scores_each_branch_in_its_own_context_and_no_reply(teacher):
    student = make_model()
    with_reply = branching.sequence(range(10, 30), [5, 6, 7, 8, 9, 4], loss_mask=[1, 1, 0, 0, 1, 0])
    episodes = [branching.episode(*branching.forgetful_turns(3)), branching.episode(with_reply, reward=0.0)]
    assert_follows_formula(make_distiller(student, teacher), student, teacher, as_groups([episodes]))


def test_later_updates_clip_against_the_advantages_of_the_old_weights(teacher):
    student = make_model()
    groups = make_groups(student)
    old = copy.deepcopy(student)
    grpo = make_distiller(student, teacher, optim={"num_iterations": 2, "learning_rate": 3e-3})
    seen = []

    def note_gradient():
        gradient = torch.cat([weight.grad.flatten() for weight in student.parameters()])
        seen.append((gradient, copy.deepcopy(student.state_dict())))

    figures = grpo.learn(groups, 0, before_update=note_gradient)
    gradient, weights = seen[1]
    moved = copy.deepcopy(old)
    moved.load_state_dict(weights)
    plain_teacher = load(teacher)
    terms = []
    for prompt_ids, ids, _, advantage in responses_of(groups):
        before = plain_logprobs(old, prompt_ids, ids).detach()
        advantages = advantage + plain_logprobs(plain_teacher, prompt_ids, ids).detach() - before
        ratio = (plain_logprobs(moved, prompt_ids, ids) - before).exp()
        terms.append(-torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages))
    torch.cat(terms).mean().backward()
    assert figures["clip_ratio/region_mean"] > 0
    assert relative_error(gradient, tiny.take_gradient(moved)) < 1e-4


def test_over_all_tokens_the_gradient_is_that_of_the_reverse_kl(teacher):
    """Each token is a response of its own, and an importance weight makes it count by its probability."""
    student = make_model()
    prompt = [3, 4, 5]
    ours = tiny.plain_distributions(student, prompt, [0])[0]
    theirs = tiny.plain_distributions(load(teacher), prompt, [0])[0].detach()
    (ours.exp() * (ours - theirs)).sum().backward()
    expected = tiny.take_gradient(student)
    uniform = [-np.log(tiny.VOCABULARY)]
    each = [tiny.make_trajectory(prompt, [token], logprobs=uniform, reward=0.0) for token in range(tiny.VOCABULARY)]
    gradient, _ = gradient_of_step(make_distiller(student, teacher, importance_cap=1e6), as_groups([each]))
    assert relative_error(gradient, expected) < 1e-4


def test_a_student_learns_nothing_from_its_own_copy_at_any_temperature(tiny_model):
    student = load(tiny_model)
    grpo = make_distiller(student, tiny_model, {"temperature": 0.5})
    gradient, figures = gradient_of_step(grpo, make_groups(student, FLAT))
    assert gradient.norm() < 1e-4
    assert abs(figures["teacher/kl"]) < 1e-5


def test_responses_that_are_left_out_get_no_teaching(teacher):
    student = make_model()
    groups = changed(make_groups(student), lambda one: replace(one, finish_reason="stop") if one.reward else one)
    kept = changed(groups, lambda one: one if one.finish_reason == "stop" else replace(one, advantage=None))
    loss, _ = plain_distillation(student, load(teacher), responses_of(kept))
    loss.backward()
    expected = tiny.take_gradient(student)
    gradient, _ = gradient_of_step(make_distiller(student, teacher, mask_truncated_completions=True), groups)
    assert relative_error(gradient, expected) < 1e-5


def test_a_spare_embedding_that_the_teacher_lacks_ends_the_teaching_of_its_response(teacher):
    student = make_model(vocab_size=320)
    grpo = make_distiller(student, teacher)
    responses = [tiny.make_trajectory([3, 4], ids, reward=0.0) for ids in ([5, 6, 300, 7], [300, 5])]
    loss, kl = plain_distillation(student, load(teacher), [([3, 4], [5, 6], [1, 1], 0.0)])
    (loss * 2 / 6).backward()
    expected = tiny.take_gradient(student)
    gradient, figures = gradient_of_step(grpo, as_groups([responses]))
    assert relative_error(gradient, expected) < 1e-5
    assert figures["teacher/kl"] == pytest.approx(kl * 2 / 6, abs=1e-5)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.1)])
def test_an_adapter_teaches_frozen_and_in_the_runs_precision(teacher, tmp_path, precision, tolerance, device):
    adapted = tiny.shake(peft.get_peft_model(load(teacher), peft.LoraConfig(target_modules="all-linear")), 0.2)
    adapted.save_pretrained(tmp_path)
    opened = open_teacher(GRPOConfig(loss={"teacher": tmp_path}), make_model(), precision, device)
    weights = list(opened.policy.parameters())
    assert {weight.dtype for weight in weights} == {tiny.DTYPES[precision]}
    assert not any(weight.requires_grad for weight in weights)
    prompt, ids = range(10, 30), range(40, 70)
    (found,) = opened.logprobs([make_sample(prompt, ids)])
    assert (found - plain_logprobs(adapted, prompt, ids)).abs().mean() < tolerance
    assert (found - plain_logprobs(load(teacher), prompt, ids)).abs().mean() > 0.5


def test_a_teacher_that_runs_out_of_memory_takes_smaller_passes(teacher, monkeypatch):
    opened = open_teacher(GRPOConfig(loss={"teacher": teacher}), make_model())
    samples = [make_sample(range(10, 20), range(start, start + 20)) for start in range(30, 36)]
    expected = opened.logprobs(samples)
    forward = Policy.forward
    room = 60

    def cramped(policy, batch, *arguments):
        if len(batch.tree.ids) > room:
            raise torch.OutOfMemoryError("out of memory")
        return forward(policy, batch, *arguments)

    monkeypatch.setattr(Policy, "forward", cramped)
    monkeypatch.setattr("gc.collect", lambda: None)
    torch.testing.assert_close(opened.logprobs(samples), expected)
    room = 10
    with pytest.raises(RunError, match=r"too little memory for loss\.teacher"):
        opened.logprobs(samples)


def test_a_teacher_that_gives_nan_stops_the_step_before_any_update(teacher):
    student = make_model()
    grpo = make_distiller(student, teacher)
    grpo.teacher.policy.model.lm_head.weight.fill_(torch.nan)
    with pytest.raises(RunError, match=r"loss\.teacher gave log-probs that are not finite"):
        grpo.learn(make_groups(student), 0, before_update=lambda: pytest.fail("it went on to update"))
