"""Whole runs with a local teacher, and what is refused before one starts."""

import io

import PIL.Image
import pytest
import torch
from transformers import AutoModelForCausalLM

from grpo import GRPOConfig
from grpo.cli import main
from grpo.learner.sharding.replicated import Replicated
from grpo.runtime.errors import UserError
from tests import tiny, tiny_vision
from tests.algorithms.teachers.examples import plain_distillation, save_teacher, with_added, with_swapped
from tests.ranks.launching import launcher, make_project, run
from tests.ranks.test_runs import final_weights
from tests.runs import ROWS, assert_same_run, low_ids, make_trainer, metrics, rollouts, train
from tests.servers import TEMPERATURE
from tests.versions import assert_every_group_is_accounted_for

PICTURED = [
    {"prompt": "What is it?", "image": PIL.Image.open(io.BytesIO(tiny_vision.picture(seed)))} for seed in (0, 1)
]


class Echo:
    """An environment that answers twice, and fails for every third episode that is made."""

    made = 0

    def __init__(self, scenario, seed):
        self.turns = 0

    def reset(self, seed=None):
        Echo.made += 1
        self.fails = Echo.made % 3 == 0
        self.turns = 0
        return "Go."

    def step(self, reply):
        if self.fails:
            raise RuntimeError("broken")
        self.turns += 1
        return "And?", 0.0, self.turns == 2, {}

    def close(self):
        pass


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_teacher(tmp_path_factory.mktemp("teacher"))


@pytest.fixture
def gradients(monkeypatch):
    """The gradient of each update."""
    found = []
    update = Replicated.update

    def noting(sharding):
        found.append(torch.cat([weight.grad.flatten() for weight in sharding.trained.values()]))
        return update(sharding)

    monkeypatch.setattr(Replicated, "update", noting)
    return found


def assert_first_step_follows_formula(folder, gradient, student, teacher, **formula):
    rows = [row for row in rollouts(folder) if row["step"] == 1 and row["advantage"] is not None]
    responses = [(row["prompt_ids"], row["completion_ids"], row["loss_mask"], row["advantage"]) for row in rows]
    plain_student, plain_teacher = map(AutoModelForCausalLM.from_pretrained, (student, teacher))
    loss, kl = plain_distillation(plain_student, plain_teacher, responses, **formula)
    loss.backward()
    assert tiny.relative_error(gradient, tiny.take_gradient(plain_student)) < 1e-4
    assert next(row for row in metrics(folder) if row["step"] == 1)["teacher/kl"] == pytest.approx(kl, abs=1e-4)


@pytest.mark.parametrize("rewards", [[], [low_ids]], ids=["alone", "beside a reward"])
def test_a_step_has_the_formulas_gradient(tiny_model, teacher, tmp_path, gradients, rewards):
    loss = {"teacher": teacher, "teacher_weight": 0.5, "multi_objective_aggregation": "normalize_then_sum"}
    train(tiny_model, tmp_path, rewards, max_steps=1, loss=loss, rollout={"temperature": 0.8})
    assert any(row["advantage"] for row in rollouts(tmp_path)) == bool(rewards)
    assert_first_step_follows_formula(tmp_path, gradients[0], tiny_model, teacher, weight=0.5, temperature=0.8)


def test_episodes_learn_from_a_teacher_alone_unless_they_fail(tiny_model, teacher, tmp_path, gradients):
    settings = {"rollout": {"max_completion_length": 80}, "episodes": {"max_turn_length": 4}, "max_steps": 1}
    train(tiny_model, tmp_path, [], arguments={"env_factory": Echo}, loss={"teacher": teacher}, **settings)
    assert any(0 in row["loss_mask"] for row in rollouts(tmp_path))
    assert metrics(tmp_path)[0]["rewards/missing"] == 2
    assert_first_step_follows_formula(tmp_path, gradients[0], tiny_model, teacher)


def test_the_command_distils_with_no_reward(tiny_model, teacher, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    _, *arguments = make_project(tmp_path, tiny_model, rewards=[], max_steps=40, data={"eval_size": 2})
    arguments += ["--loss.teacher", teacher, "--rollout.num_generations_eval", "16"]
    assert not main(["train", *arguments, "--dry_run"])
    assert "The KL from the student to the teacher is" in capsys.readouterr().out
    assert not main(["train", *arguments])
    assert "flat" not in "".join(capsys.readouterr())

    first, *_, last = metrics(tmp_path / "run")
    assert 0 < last["eval/teacher/kl"] < 0.6 * first["eval/teacher/kl"]
    assert last["time/learn/teacher"] > 0
    assert [last[name] for name in ("reward", "eval/reward", "frac_reward_zero_std")] == [None] * 3
    assert {row["reward"] for row in rollouts(tmp_path / "run")} == {None}
    assert not main(["report", "run"])
    assert "teacher/kl" in (tmp_path / "run/report.html").read_text()


def test_the_held_out_kl_is_that_of_the_held_out_responses(tiny_model, teacher, tmp_path):
    seen = []

    def noting(prompts, completion_ids, **_):
        seen.extend(zip(prompts, completion_ids, strict=True))
        return [0.0] * len(prompts)

    settings = {"loss": {"teacher": teacher}, "data": {"chat": False}, "rollout": {"temperature": 0.8}}
    measured = make_trainer(tiny_model, tmp_path, noting, **settings).evaluate(ROWS)
    responses = [(tiny.make_tokenizer().encode(prompt), ids, [1] * len(ids), 0) for prompt, ids in seen]
    _, kl = plain_distillation(*map(AutoModelForCausalLM.from_pretrained, (tiny_model, teacher)), responses, 1, 0.8)
    assert measured["eval_teacher/kl"] == pytest.approx(kl, abs=1e-4)


@pytest.mark.parametrize(("rewards", "weights"), [([], None), ([low_ids], [0])], ids=["none", "weightless"])
def test_with_no_reward_that_counts_the_best_step_is_the_nearest_to_the_teacher(
    tiny_model, teacher, tmp_path, rewards, weights
):
    settings = {"loss": {"teacher": teacher}, "reward_weights": weights, "data": {"eval_size": 2}, "eval_steps": 1}
    trainer = train(tiny_model, tmp_path / "run", rewards, max_steps=3, load_best_model_at_end=True, **settings)
    distances = [row["eval/teacher/kl"] for row in metrics(tmp_path / "run") if row["step"]]
    assert trainer.state.best_metric == min(distances) < max(distances)
    with pytest.raises(UserError, match="would reject every group"):
        make_trainer(tiny_model, tmp_path / "other", rewards, rollout={"group_filter": "not_flat"}, **settings)


def test_a_resumed_run_is_the_same_run(tiny_model, teacher, tmp_path):
    settings = {"rewards": [], "loss": {"teacher": teacher}, "lora": {"rank": 2}}
    train(tiny_model, tmp_path / "whole", max_steps=3, **settings)
    train(tiny_model, tmp_path / "parts", max_steps=1, **settings)
    train(tiny_model, tmp_path / "parts", max_steps=3, resume=True, **settings)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_a_sampler_that_runs_ahead_goes_on_through_evaluations(served_model, server, teacher, tmp_path):
    rollout = {"temperature": TEMPERATURE, "vllm": {"urls": [server]}, "max_staleness": 2}
    held_out = {"eval_dataset": [{"prompt": "Another question"}]}
    settings = {"rollout": rollout, "eval_steps": 2, "arguments": held_out, "optim": {"learning_rate": 1e-3}}
    train(served_model, tmp_path, [], max_steps=4, loss={"teacher": teacher}, **settings)
    rows = metrics(tmp_path)
    assert [row["step"] for row in rows if row.get("eval/teacher/kl")] == [0, 2, 4]
    assert max(row["staleness/max"] for row in rows[1:]) in (1, 2)  # which, depends on when the server starts a group
    assert_every_group_is_accounted_for(tmp_path)


def test_the_teacher_sees_the_students_images(tmp_path):
    student = tiny_vision.save_vlm(tmp_path / "student", "qwen3_vl")
    teacher = tiny_vision.save_vlm(tmp_path / "teacher", "qwen3_vl", seed=1)
    train(student, tmp_path / "run", [], PICTURED[:1], max_steps=1, loss={"teacher": teacher})
    model, processor = tiny_vision.load_vlm(teacher)
    gaps = []
    for row in rollouts(tmp_path / "run"):
        turn = tiny_vision.user_turn("What is it?")
        theirs = tiny_vision.plain_logprobs(model, processor, turn, [tiny_vision.picture(0)], row["completion_ids"])
        gaps.append(torch.tensor(row["logprobs"]) - theirs)
    assert metrics(tmp_path / "run")[0]["teacher/kl"] == pytest.approx(torch.cat(gaps).mean().item(), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddp", "zero3"])
def test_ranks_distil_as_one_process_does(tiny_model, teacher, tmp_path, monkeypatch, kind):
    steady = {"learning_rate": 0.05, "adam_epsilon": 1.0}  # so that Adam does not magnify rounding
    recipe, *arguments = make_project(
        tmp_path, tiny_model, rewards=[], loss={"teacher": teacher}, optim=steady, data={"eval_size": 1}
    )
    run([*launcher(kind), recipe, *arguments], tmp_path)
    monkeypatch.chdir(tmp_path)
    assert not main(["train", *arguments, "--output_dir", "alone"])
    for name in ("teacher/kl", "eval/teacher/kl", "grad_norm"):
        ours, alone = ([row[name] for row in metrics(tmp_path / one) if name in row] for one in ("run", "alone"))
        assert len(ours) == 2
        assert ours == pytest.approx(alone, rel=1e-3)
    torch.testing.assert_close(final_weights(tmp_path / "run"), final_weights(tmp_path / "alone"), rtol=0, atol=1e-6)


@pytest.mark.parametrize("rows", [(260, 320), (320, 260)])
def test_spare_embeddings_may_differ(tmp_path, rows):
    student = save_teacher(tmp_path / "student", "llama", vocab_size=rows[0])
    train(student, tmp_path / "run", [], loss={"teacher": save_teacher(tmp_path / "teacher", vocab_size=rows[1])})
    assert all(row["teacher/kl"] > 0 and row["grad_norm"] > 0 for row in metrics(tmp_path / "run"))


@pytest.mark.parametrize("added", [[], ["<think>"]])
def test_the_teacher_may_have_added_tokens(tiny_model, tmp_path, added):
    teacher = save_teacher(tmp_path / "teacher", tokenizer=with_added("<think>", "</think>"), vocab_size=264)
    train(tiny_model, tmp_path / "run", [], loss={"teacher": teacher}, loading={"added_tokens": added})
    assert all(row["teacher/kl"] > 0 for row in metrics(tmp_path / "run"))


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize(
    ("teacher_has", "settings", "message"),
    [
        ({"tokenizer": with_swapped("a", "b")}, {}, "another vocabulary .* id 64 is 'a' for the student, and 'b' for"),
        ({"vocab_size": 259}, {}, "id 259 is '<end>' for the student, and no token for the teacher"),
        ({"vocab_size": 320}, {"loading": {"added_tokens": ["<a>"]}}, "id 260 is '<a>' for the student, and no token"),
        (
            {"tokenizer": with_added("<b>"), "vocab_size": 320},
            {"loading": {"added_tokens": ["<a>"]}},
            "id 260 is '<a>' for the student, and '<b>'",
        ),
        ({"max_position_embeddings": 16}, {}, "can read 16 tokens"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "quantised by fp8, .* Serve it with vLLM"),
        ({}, {"rollout": {"group_filter": "not_flat"}}, "would reject every group"),
        (
            {},
            {"curriculum": {"sampler": "learnability", "parameters": {"answer": {"min_value": 0, "max_value": 6}}}},
            "chooses by rewards",
        ),
    ],
)
def test_mistakes_are_refused_before_any_weights_load(tiny_model, tmp_path, teacher_has, settings, message):
    loss = {"teacher": save_teacher(tmp_path / "teacher", **teacher_has)}
    with pytest.raises(UserError, match=message):
        make_trainer(tiny_model, tmp_path / "run", [], loss=loss, **settings)


@pytest.mark.usefixtures("no_weights")
def test_a_missing_teacher_is_named(tiny_model, tmp_path):
    with pytest.raises(UserError, match=r"^loss\.teacher: there is no folder"):
        make_trainer(tiny_model, tmp_path, [], loss={"teacher": tmp_path / "absent"})
    with pytest.raises(UserError, match="no reward to train on"):
        make_trainer(tiny_model, tmp_path, [])


@pytest.mark.usefixtures("no_weights")
def test_a_teacher_that_would_not_see_the_images_is_refused(tmp_path):
    student = tiny_vision.save_vlm(tmp_path / "student", "qwen3_vl")
    _, processor = tiny_vision.load_vlm(student)
    blind = save_teacher(tmp_path / "blind", tokenizer=processor.tokenizer, vocab_size=tiny_vision.VOCABULARY)
    coarse = tiny_vision.save_vlm(tmp_path / "coarse", "qwen3_vl")
    processor.image_processor.patch_size *= 2
    processor.save_pretrained(coarse)
    for teacher, message in ((blind, "cannot see the student's images"), (coarse, "makes other tokens of a")):
        with pytest.raises(UserError, match=message):
            make_trainer(student, tmp_path / "run", [], PICTURED, loss={"teacher": teacher})


def test_another_stop_token_and_a_filter_of_flat_groups_get_warnings(tiny_model, tmp_path, capsys):
    tokenizer = tiny.make_tokenizer()
    tokenizer.eos_token = "<end>"
    loss = {"teacher": save_teacher(tmp_path / "teacher", tokenizer=tokenizer)}
    make_trainer(tiny_model, tmp_path / "run", loss=loss, rollout={"group_filter": "not_flat"})
    said = " ".join("".join(capsys.readouterr()).split())
    assert f"rollout.stop_token_ids: [{tiny.END_OF_TURN}]" in said
    assert "drops flat groups, from which loss.teacher would still teach" in said


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ({"teacher": "localhost:8000"}, "with its scheme"),
        ({"teacher": "http://me:hunter2hunter2@localhost:8000"}, "its key in VLLM_API_KEY"),
        ({"teacher": "owner/name", "teacher_name": "name"}, "must be that server's URL"),
    ],
)
def test_wrong_settings_are_refused(loss, message):
    with pytest.raises(ValueError, match=message) as refusal:
        GRPOConfig(loss=loss)
    assert "hunter2" not in str(refusal.value)
