"""Keeping the best step and stopping early, on held-out scores that are known in advance."""

import json

import pytest
from safetensors.torch import load_file

from grpo.cli import main
from grpo.runtime.errors import RunError, UserError
from tests.runs import low_ids, make_trainer, metrics, rollouts

HELD_OUT = [{"prompt": "Held out", "answer": "000"}]
# After each step. The first is before training, and does not compete.
SCORES = [1, 2, 4, 3, 4, 0, 8, 5]


def scripted(prompts, completion_ids, trainer_state, **_):
    """Training rewards differ, so that every step changes the weights."""
    if prompts[0] == "Held out":
        return [SCORES[trainer_state.global_step]] * len(prompts)
    if prompts[0] == "Mirror":
        return [-SCORES[trainer_state.global_step]] * len(prompts)
    return low_ids(completion_ids)


def trainer_for(model, folder, held_out=HELD_OUT, reward=scripted, **settings):
    defaults = {"max_steps": 5, "eval_steps": 1, "save_steps": 0, "load_best_model_at_end": True}
    rollout = {"group_size": 2, "prompts_per_step": 1, "max_completion_length": 2}
    arguments = {"eval_dataset": held_out}
    return make_trainer(model, folder, reward, arguments=arguments, rollout=rollout, **defaults | settings)


def trained(*arguments, **settings):
    trainer = trainer_for(*arguments, **settings)
    trainer.train()
    return trainer


def saved_steps(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("checkpoints/step-*"))


def best_of(folder):
    return json.loads((folder / "run.json").read_text()).get("best")


def same_weights(folder, other):
    weights, others = (load_file(next(path.glob("*.safetensors"))) for path in (folder, other))
    return weights.keys() == others.keys() and all(weight.equal(others[name]) for name, weight in weights.items())


@pytest.mark.parametrize("settings", [{}, {"precision": "bf16"}, {"lora": {"rank": 2}}], ids=["fp32", "bf16", "lora"])
def test_final_is_the_model_of_the_best_step(tiny_model, tmp_path, settings):
    """Step 4 only equals step 2."""
    run = tmp_path / "run"
    trainer = trained(tiny_model, run, save_steps=1, save_total_limit=1, **settings)
    trained(tiny_model, tmp_path / "two", max_steps=2, load_best_model_at_end=False, **settings)
    assert same_weights(run / "final", tmp_path / "two/final")
    assert saved_steps(run) == [2, 5]
    assert best_of(run) == {"step": 2, "metric": "eval/reward", "value": 4}
    assert (trainer.state.global_step, trainer.state.best_model_checkpoint) == (5, str(run / "checkpoints/step-2"))
    assert "up to step 2." in (run / "final/README.md").read_text()
    trainer.save_model(tmp_path / "saved")
    assert same_weights(tmp_path / "saved", run / "final")


def test_the_run_folder_stands_for_its_best_step(tiny_model, tmp_path):
    trained(tiny_model, tmp_path / "run")
    assert main(["export", "--model", str(tmp_path / "run"), "--output_dir", str(tmp_path / "exported")]) == 0
    assert same_weights(tmp_path / "exported", tmp_path / "run/final")


@pytest.mark.parametrize(
    ("settings", "steps", "best"),
    [
        ({}, [2, 5], 2),  # step 1 was saved only for being the best, and went when it was beaten
        ({"save_steps": 1}, [1, 2, 3, 4, 5], 2),
        ({"max_steps": 7, "save_steps": 2}, [2, 4, 6, 7], 6),
        ({"greater_is_better": False, "max_steps": 4}, [1, 4], 1),
        ({"save_strategy": "best", "save_steps": 1, "load_best_model_at_end": False}, [2, 5], None),
    ],
)
def test_which_checkpoints_are_left(tiny_model, tmp_path, settings, steps, best):
    trained(tiny_model, tmp_path, **settings)
    assert saved_steps(tmp_path) == steps
    assert (best_of(tmp_path) or {}).get("step") == best


@pytest.mark.parametrize("in_a_new_trainer", [False, True])
def test_training_goes_on_from_the_last_step_and_not_the_best(tiny_model, tmp_path, in_a_new_trainer):
    trainer = trained(tiny_model, tmp_path / "run")
    if in_a_new_trainer:
        trainer = trainer_for(tiny_model, tmp_path / "run", resume=True)
    trainer.args.max_steps = 6
    trainer.train()
    trained(tiny_model, tmp_path / "whole", max_steps=6, load_best_model_at_end=False)
    assert best_of(tmp_path / "run")["step"] == 6
    assert same_weights(tmp_path / "run/final", tmp_path / "whole/final")
    assert rollouts(tmp_path / "run") == rollouts(tmp_path / "whole")


def test_a_better_step_that_was_not_kept_is_named(tiny_model, tmp_path, capsys):
    trained(tiny_model, tmp_path, max_steps=3, load_best_model_at_end=False)
    trained(tiny_model, tmp_path, resume=True, max_steps=3)
    assert best_of(tmp_path)["step"] == 3
    assert "Step 2, which has no checkpoint, did better than step 3" in "".join(capsys.readouterr())


def test_a_run_that_only_got_worse_says_so(tiny_model, tmp_path, capsys):
    trained(tiny_model, tmp_path, max_steps=2, greater_is_better=False)
    assert "The model before training did better than step 1" in "".join(capsys.readouterr())


@pytest.mark.parametrize(("threshold", "last"), [(0, 4), (2, 3)])
def test_early_stopping(tiny_model, tmp_path, capsys, threshold, last):
    settings = {"max_steps": 7, "early_stopping_patience": 2, "early_stopping_threshold": threshold}
    trained(tiny_model, tmp_path, **settings)
    assert (metrics(tmp_path)[-1]["step"], best_of(tmp_path)["step"]) == (last, 2)
    assert "Stopped early, after 2 evaluations with no better reward." in capsys.readouterr().out
    trained(tiny_model, tmp_path, resume=True, **settings)
    assert (metrics(tmp_path)[-1]["step"], best_of(tmp_path)["step"]) == (last, 2)


@pytest.mark.parametrize(
    ("metric", "best"), [("plain/reward", 2), ("eval_mirror_reward", 1), ("eval/mirror/reward", 1)]
)
def test_a_named_set_decides(tiny_model, tmp_path, capsys, metric, best):
    sets = {"plain": HELD_OUT, "mirror": [{"prompt": "Mirror", "answer": "000"}]}
    trainer = trained(tiny_model, tmp_path, sets, max_steps=3, metric_for_best_model=metric, early_stopping_patience=5)
    assert best_of(tmp_path)["step"] == trainer.state.best_global_step == best
    assert [(row["eval/plain/reward"], row["eval/mirror/reward"]) for row in metrics(tmp_path)] == [
        (score, -score) for score in SCORES[:4]
    ]
    assert "plain reward 4.000  mirror reward -4.000" in capsys.readouterr().out
    assert trainer.evaluate()["eval_mirror_reward"] == -SCORES[3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval_steps": 0}, "load_best_model_at_end needs evaluations during training"),
        ({"held_out": None}, "load_best_model_at_end needs a held-out set"),
        ({"load_best_model_at_end": False, "early_stopping_patience": 1, "eval_steps": 0}, "patience needs evaluat"),
    ],
)
def test_settings_with_nothing_to_compare_are_refused_before_the_weights_load(
    tiny_model, tmp_path, capsys, settings, message
):
    with pytest.raises(UserError, match=message):
        trainer_for(tiny_model, tmp_path, **settings)
    assert "Loading the weights" not in capsys.readouterr().out


def test_a_metric_that_is_not_measured_is_refused_before_the_first_step(tiny_model, tmp_path):
    trainer = trainer_for(tiny_model, tmp_path, {"plain": HELD_OUT})
    with pytest.raises(UserError, match=r"'reward' is not measured. These are: .*plain/reward"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_metric_that_never_has_a_value_makes_no_final(tiny_model, tmp_path):
    def missing_when_held_out(prompts, completion_ids, **_):
        return [None] * len(prompts) if prompts[0] == "Held out" else low_ids(completion_ids)

    with pytest.raises(RunError, match="no step is the best"):
        trained(tiny_model, tmp_path, reward=missing_when_held_out, max_steps=1)
    assert saved_steps(tmp_path) == [1] and not (tmp_path / "final").exists()


def a_tenth(**arguments):
    return [score / 10 for score in scripted(**arguments)]


@pytest.mark.parametrize(
    "change",
    [
        {"reward_weights": [0.1]},
        {"reward": a_tenth},
        {"held_out": [{"prompt": "Mirror", "answer": "000"}]},
        {"data": {"prompt_template": "{prompt}"}},
    ],
    ids=["a weight", "another function", "another set", "a template"],
)
def test_scores_from_before_a_change_of_measure_do_not_compete(tiny_model, tmp_path, capsys, change):
    """Step 2 has the highest score. Its checkpoint stays, and the patience that step 3 used up does not count."""
    settings = {"save_total_limit": 1, "early_stopping_patience": 2}
    trained(tiny_model, tmp_path, max_steps=3, **settings)
    trained(tiny_model, tmp_path, max_steps=4, resume=True, **settings | change)
    assert "those up to step 3 do not compete" in capsys.readouterr().out
    assert (best_of(tmp_path)["step"], saved_steps(tmp_path)) == (4, [2, 4])

    trainer = trained(tiny_model, tmp_path, max_steps=5, resume=True, **settings | change)
    best = 5 if "held_out" in change else 4
    assert (trainer.state.global_step, trainer.state.best_global_step, best_of(tmp_path)["step"]) == (5, best, best)
    assert "did better" not in "".join(capsys.readouterr())


def test_scores_still_compete_after_a_resume_that_measures_the_deciding_set_alike(tiny_model, tmp_path):
    sets = {"plain": HELD_OUT}
    trained(tiny_model, tmp_path, sets, max_steps=2, metric_for_best_model="plain/reward")
    sets["mirror"] = [{"prompt": "Mirror", "answer": "000"}]
    changes = {"resume": True, "optim": {"learning_rate": 0.1}}
    trained(tiny_model, tmp_path, sets, max_steps=3, metric_for_best_model="plain/reward", **changes)
    assert best_of(tmp_path)["step"] == 2


def test_evaluate_takes_rows_that_lack_the_deciding_metric(tiny_model, tmp_path):
    trainer = trainer_for(tiny_model, tmp_path, {"plain": HELD_OUT}, metric_for_best_model="plain/reward")
    assert trainer.evaluate("plain")["eval_reward"] == trainer.evaluate(HELD_OUT)["eval_reward"] == SCORES[0]


def test_a_damaged_best_checkpoint_can_be_passed_over(tiny_model, tmp_path):
    trained(tiny_model, tmp_path, max_steps=3)
    (tmp_path / "checkpoints/step-2/tensors.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match=r"step-2 is damaged.*move it away and resume"):
        trained(tiny_model, tmp_path, max_steps=3, resume=True)
    (tmp_path / "checkpoints/step-2").rename(tmp_path / "damaged")
    trained(tiny_model, tmp_path, max_steps=3, resume=True)
    assert best_of(tmp_path)["step"] == 3
