"""Transformers' `EarlyStoppingCallback`, on held-out scores that are known in advance."""

import json

import pytest
import trl
from datasets import Dataset
from transformers import EarlyStoppingCallback

from grpo import GRPOConfig, GRPOTrainer
from grpo.runtime.errors import UserError
from tests.runs import ROWS, make_trainer, metrics

HELD_OUT = [{"prompt": "Held out", "answer": "000"}]
# After each step. The first is before training, and does not compete.
SCORES = [9, 2, 4, 3, 4.25, 4.25, 1, 0, 8, 8]


def scripted(completions, trainer_state, **_):
    return [SCORES[trainer_state.global_step]] * len(completions)


def stopping_trainer(model, folder, callback, held_out=HELD_OUT, **settings):
    defaults = {"max_steps": 9, "eval_steps": 1, "save_steps": 0}
    rollout = {"group_size": 2, "prompts_per_step": 1, "max_completion_length": 1}
    arguments = {"eval_dataset": held_out, "callbacks": [callback]}
    return make_trainer(model, folder, scripted, arguments=arguments, rollout=rollout, **defaults | settings)


def outcome(trainer):
    trainer.train()
    return trainer.state.global_step, trainer.state.best_global_step, trainer.state.best_metric


@pytest.mark.parametrize(
    ("patience", "threshold", "settings", "expected"),
    [
        (2, 0, {}, (6, 4, 4.25)),  # step 5 only equals the best, and step 6 is worse
        (2, 0.5, {"metric_for_best_model": "eval/rewards/scripted/mean"}, (4, 4, 4.25)),  # 4.25 is too small a gain
        (2, 0, {"greater_is_better": False}, (3, 1, 2)),
        (1, 0, {"eval_steps": 3}, (6, 3, 3)),
    ],
)
def test_it_stops_when_its_patience_is_used_up(tiny_model, tmp_path, patience, threshold, settings, expected):
    trainer = stopping_trainer(tiny_model, tmp_path, EarlyStoppingCallback(patience, threshold), **settings)
    assert outcome(trainer) == expected
    assert metrics(tmp_path)[-1]["step"] == expected[0]
    assert (tmp_path / "final").exists()


@pytest.mark.parametrize("kind", [GRPOTrainer, trl.GRPOTrainer], ids=["ours", "trls"])
def test_with_trls_config_it_stops_where_trl_does(tiny_model, tmp_path, kind):
    args = trl.GRPOConfig(
        output_dir=str(tmp_path),
        max_steps=9,
        eval_strategy="steps",
        eval_steps=1,
        eval_on_start=True,
        metric_for_best_model="eval_reward",
        num_generations=2,
        per_device_train_batch_size=2,
        max_completion_length=1,
        bf16=False,
        use_cpu=True,
    )
    rows = {"train_dataset": Dataset.from_list(ROWS), "eval_dataset": Dataset.from_list(HELD_OUT)}
    assert outcome(kind(tiny_model, scripted, args, callbacks=[EarlyStoppingCallback(2)], **rows)) == (6, 4, 4.25)


def test_a_resume_remembers_the_best_and_the_patience_used(tiny_model, tmp_path, capsys):
    def resumed(patience, max_steps):
        callback = EarlyStoppingCallback(patience)
        return stopping_trainer(tiny_model, tmp_path, callback, max_steps=max_steps, resume=True)

    assert outcome(resumed(patience=2, max_steps=5)) == (5, 4, 4.25)
    trainer = resumed(patience=2, max_steps=9)
    assert outcome(trainer) == (6, 4, 4.25)
    trainer.evaluate()  # outside training, so it uses up nothing
    assert outcome(trainer) == (6, 4, 4.25)
    assert "raise early_stopping_patience above 2" in capsys.readouterr().out
    assert outcome(resumed(patience=4, max_steps=9)) == (9, 8, 8)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval_steps": 0}, "needs evaluations during training"),
        ({"held_out": None}, "needs a held-out set"),
        ({"metric_for_best_model": "eval_loss"}, "'loss' is not measured. These are: .*reward_std"),
    ],
)
def test_early_stopping_that_could_never_act_is_refused(tiny_model, tmp_path, settings, message):
    trainer = stopping_trainer(tiny_model, tmp_path, EarlyStoppingCallback(), **settings)
    with pytest.raises(UserError, match=message):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize(
    ("given", "expected", "is_noted"),
    [
        ({}, ("reward", True), True),
        ({"metric_for_best_model": "eval_reward_std", "greater_is_better": False}, ("eval_reward_std", False), False),
    ],
)
def test_the_loss_that_transformers_fills_in_becomes_the_reward(capsys, given, expected, is_noted):
    args = trl.GRPOConfig(use_cpu=True, eval_strategy="steps", load_best_model_at_end=True, **given)
    config = GRPOConfig.from_trl(args)
    assert config.load_best_model_at_end
    assert (config.metric_for_best_model, config.best_is_highest) == expected
    assert ("highest held-out reward" in capsys.readouterr().out) == is_noted


def test_saving_the_best_takes_the_place_of_save_steps():
    config = GRPOConfig.from_trl(save_strategy="best", save_steps=7, eval_strategy="steps", eval_steps=2)
    assert (config.save_strategy, config.save_steps, config.eval_steps) == ("best", 0, 2)
    assert not config.load_best_model_at_end
    config.load_best_model_at_end = True
    assert config.checked_copy().load_best_model_at_end


def test_with_trls_config_the_best_step_is_kept_and_becomes_final(tiny_model, tmp_path):
    args = trl.GRPOConfig(
        output_dir=str(tmp_path),
        max_steps=6,
        eval_strategy="steps",
        eval_steps=1,
        save_strategy="best",
        load_best_model_at_end=True,
        num_generations=2,
        per_device_train_batch_size=2,
        max_completion_length=1,
        bf16=False,
        use_cpu=True,
    )
    trainer = GRPOTrainer(tiny_model, scripted, args, ROWS, HELD_OUT)
    trainer.train()
    assert json.loads((tmp_path / "run.json").read_text())["best"] == {
        "step": 4,
        "metric": "eval/reward",
        "value": 4.25,
    }
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoints/step-4")


@pytest.mark.parametrize("metric", ["eval_falling_reward", "falling/reward"])
def test_the_callback_watches_the_set_that_the_metric_names(tiny_model, tmp_path, metric):
    def by_set(completions, answer, trainer_state, **_):
        return [float(sign) * trainer_state.global_step for sign in answer]

    sets = {"rising": [{"prompt": "Up", "answer": "1"}], "falling": [{"prompt": "Down", "answer": "-1"}]}
    arguments = {"eval_dataset": sets, "callbacks": [EarlyStoppingCallback(2)]}
    settings = {"max_steps": 5, "eval_steps": 1, "metric_for_best_model": metric}
    assert outcome(make_trainer(tiny_model, tmp_path, by_set, arguments=arguments, **settings)) == (3, 1, -1)
