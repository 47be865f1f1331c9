"""The trainer of fixed data sets, through `grpo sft`: its order, held-out sets, resume and checkpoints."""

import json
import signal
import tracemalloc

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, TrainerCallback

from grpo.cli import main
from grpo.cli.sft import read_config
from grpo.runtime.config import merge, validate
from grpo.runtime.errors import UserError
from grpo.trainer.supervised.data import SupervisedData
from grpo.trainer.supervised.sft import SFTObjective
from grpo.trainer.supervised.sft_config import SFTConfig
from grpo.trainer.supervised.trainer import SupervisedTrainer
from tests.evaluation.commands import write_rows
from tests.ranks.launching import launcher, run
from tests.runs import assert_same_run, make_trainer, metrics

ROWS = [{"prompt": f"Question {number}{'?' * number}", "completion": f"Answer {number}"} for number in range(7)]


def config_for(model, folder, rows=ROWS, **settings):
    path = folder.with_name(f"{folder.name}.jsonl")
    write_rows(path, rows)
    defaults = {"model": model, "output_dir": folder, "precision": "fp32", "batch_size": 3, "data": {"path": path}}
    return validate(SFTConfig, merge(defaults | {"optim": {"learning_rate": 1e-2}}, settings))


def train(*arguments, callbacks=(), **settings):
    trainer = SupervisedTrainer(config_for(*arguments, **settings), SFTObjective, callbacks)
    trainer.train()
    return trainer


def data_of(*arguments, **settings):
    config = config_for(*arguments, **settings)
    return SupervisedData(config.data, SFTObjective(config))


def prompts_of(examples):
    prompts = (example.prompt for example in examples)
    return [prompt if isinstance(prompt, str) else prompt[-1]["content"] for prompt in prompts]


@pytest.fixture
def batches(monkeypatch):
    """The examples of each update."""
    seen = []
    batch = SFTObjective.batch
    monkeypatch.setattr(SFTObjective, "batch", lambda self, examples: seen.append(examples) or batch(self, examples))
    return seen


def test_an_epoch_has_each_example_once(tiny_model, tmp_path, batches):
    train(tiny_model, tmp_path / "run", num_train_epochs=2)
    assert [len(batch) for batch in batches] == [3, 3, 1, 3, 3, 1]
    first, second = (
        [prompt for batch in epoch for prompt in prompts_of(batch)] for epoch in (batches[:3], batches[3:])
    )
    assert sorted(first) == sorted(second) == [row["prompt"] for row in ROWS]
    assert first != second
    assert [row["epoch"] for row in metrics(tmp_path / "run")][2::3] == [1, 2]


def test_a_run_is_one_epoch_unless_it_is_given_steps(tmp_path):
    (tmp_path / "epochs.yaml").write_text("num_train_epochs: 3")
    assert read_config([]).num_train_epochs == 1
    assert read_config(["--max_steps", "5"]).checked_copy().num_train_epochs is None
    assert read_config(["--config", str(tmp_path / "epochs.yaml"), "--max_steps", "5"]).num_train_epochs is None


def test_training_equals_a_plain_loop(tiny_model, tmp_path, batches):
    """Adam's epsilon is large, so that it does not magnify rounding."""
    train(tiny_model, tmp_path / "run", optim={"adam_epsilon": 1e-2, "lr_scheduler_type": "linear"})
    model = AutoModelForCausalLM.from_pretrained(tiny_model).eval()
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-2, weight_decay=0)
    for step, (batch, logged) in enumerate(zip(batches, metrics(tmp_path / "run"), strict=True)):
        losses = []
        for sample in (sample for example in batch for sample in example.samples):
            ids = torch.tensor(sample.ids).long()
            each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
            losses.append(each[torch.tensor(sample.loss_mask[1:]).bool()])
        loss = torch.cat(losses).mean()
        assert logged["loss"] == pytest.approx(loss.item(), rel=1e-5)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - step / 3)
        optimizer.step()
    for name, weight in load_file(tmp_path / "run/final/model.safetensors").items():
        torch.testing.assert_close(weight, model.state_dict()[name], atol=1e-6, rtol=1e-4)


class SignalAfter(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_log(self, args, state, control, **_):
        if state.global_step == self.step:
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("settings", [{}, {"precision": "bf16", "lora": {"rank": 2}}], ids=["fp32", "bf16-lora"])
def test_a_stopped_run_resumes_bit_for_bit(tiny_model, tmp_path, settings):
    settings = settings | {"num_train_epochs": 2, "eval_steps": 3, "data": {"eval_size": 2}}
    train(tiny_model, tmp_path / "whole", **settings)
    with pytest.raises(KeyboardInterrupt):
        train(tiny_model, tmp_path / "run", callbacks=[SignalAfter(1)], **settings)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-1"]
    train(tiny_model, tmp_path / "run", resume=True, **settings)
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": ROWS[::-1]}, "had other training data"),
        ({"data": {"eval_size": 1}}, "had other training data"),
        ({"batch_size": 2}, "batch_size = 2, but the run being resumed has 3"),
        ({"resume": False}, "already holds a run"),
    ],
)
def test_a_resume_that_would_repeat_or_skip_examples_is_refused(tiny_model, tmp_path, change, message):
    train(tiny_model, tmp_path / "run", max_steps=1)
    with pytest.raises(UserError, match=message):
        train(tiny_model, tmp_path / "run", **{"resume": True} | change)


def test_grpo_holds_out_the_same_prompts_and_does_not_take_the_folder(tiny_model, tmp_path):
    folder = tmp_path / "run"
    held_out = prompts_of(data_of(tiny_model, folder, data={"eval_size": 3}).held_out[""])
    train(tiny_model, folder, data={"eval_size": 3})
    grpo = make_trainer(str(folder / "final"), tmp_path / "grpo", rows=ROWS, data={"eval_size": 3})
    assert sorted(task.string_prompt for task in grpo._plan.inputs.held_out_sets[""]) == held_out
    with pytest.raises(UserError, match="holds an SFT run"):
        make_trainer(tiny_model, folder, resume=True)


def test_later_stages_warn_of_measuring_on_prompts_that_were_fine_tuned_on(tiny_model, tmp_path, capsys):
    train(tiny_model, tmp_path / "run", max_steps=1, data={"eval_size": 2})
    final = str(tmp_path / "run/final")
    make_trainer(final, tmp_path / "grpo", rows=ROWS, data={"eval_size": 2})
    assert "was trained on" not in "".join(capsys.readouterr())
    make_trainer(final, tmp_path / "grpo", rows=ROWS, data={"eval_size": 3})
    assert "1 of the 3 held-out prompts are in the data" in "".join(capsys.readouterr())

    flags = ["--model", final, "--data.path", str(tmp_path / "run.jsonl"), "--output_dir", str(tmp_path / "eval")]
    assert main(["eval", *flags, "--rewards", "grpo.rewards:length", "--rollout.max_completion_length", "1"]) == 0
    assert json.loads((tmp_path / "eval/results.json").read_text())["prompts_trained_on"] == 5


def test_no_example_of_a_held_out_prompt_is_trained_on(tiny_model, tmp_path):
    rows = ROWS + [{"prompt": row["prompt"].replace(" ", "  "), "completion": "Again"} for row in ROWS]
    data = data_of(tiny_model, tmp_path / "run", rows, data={"eval_size": 2})
    held_out, training = (
        {" ".join(one.split()) for one in prompts_of(part)} for part in (data.held_out[""], data.training)
    )
    assert (len(data.held_out[""]), len(held_out), len(data.training)) == (4, 2, 10)
    assert not held_out & training


def test_named_sets_are_measured_apart_and_one_picks_the_best(tiny_model, tmp_path):
    """The model learns one set, which has the training data's completions, and unlearns the other."""
    sets = {"like": ROWS[:2], "unlike": [{"prompt": "Other", "completion": "#~#~#~#~#~#~#~#~#~#~"}]}
    for name, rows in sets.items():
        write_rows(tmp_path / f"{name}.jsonl", rows)
    folder = tmp_path / "run"
    data = {"eval_path": {name: str(tmp_path / f"{name}.jsonl") for name in sets}}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "unlike/loss", "early_stopping_patience": 2}
    train(tiny_model, folder, data=data, max_steps=20, eval_steps=1, **best)
    rows = metrics(folder)
    facts = json.loads((folder / "run.json").read_text())
    lowest = min(rows[1:], key=lambda row: row["eval/unlike/loss"])
    assert (facts["algorithm"], facts["train_examples"], facts["eval_examples"]) == ("sft", 5, 3)
    assert facts["best"]["step"] == lowest["step"] == rows[-1]["step"] - 2
    assert rows[-1]["eval/like/loss"] < rows[0]["eval/like/loss"]
    train(str(folder / "final"), tmp_path / "again", data=data, max_steps=1)
    assert metrics(tmp_path / "again")[0]["eval/unlike/loss"] == pytest.approx(lowest["eval/unlike/loss"], rel=1e-6)
    assert "trained with SFT" in (folder / "final/README.md").read_text()


def test_a_runs_config_with_another_metric_has_that_metrics_direction(tiny_model, tmp_path):
    assert not train(tiny_model, tmp_path / "run", max_steps=1).args.best_is_highest
    flags = ["--config", str(tmp_path / "run/config.yaml"), "--metric_for_best_model", "accuracy"]
    assert read_config(flags).best_is_highest


def test_named_sets_can_be_a_flag():
    config = read_config(["--data.eval_path", "{easy: a.jsonl, hard: b.jsonl}"])
    assert config.data.held_out_sources == {"easy": ("a.jsonl", "auto"), "hard": ("b.jsonl", "auto")}


@pytest.mark.parametrize(
    ("settings", "message"),
    [("batch_size: 4\nmax_steps: 2", "is for `grpo sft`"), ("rewards: []\nloss: {teacher: big}", "its teacher alone")],
)
def test_eval_says_why_it_cannot_take_a_config_with_no_rewards(tmp_path, capsys, settings, message):
    (tmp_path / "run.yaml").write_text(settings)
    assert main(["eval", "--config", str(tmp_path / "run.yaml")]) == 2
    assert message in capsys.readouterr().err


def test_long_examples_are_counted_and_left_out(tiny_model, tmp_path, capsys):
    longest = data_of(tiny_model, tmp_path / "run").longest
    data = data_of(tiny_model, tmp_path / "run", data={"max_length": longest - 2})
    assert (len(data.training), data.too_long, data.longest) == (5, 2, longest - 2)
    assert "Left out 2 of the 7 examples" in "".join(capsys.readouterr())


def test_memory_does_not_hold_the_examples(tiny_model, tmp_path):
    """Each has 200 tokens, and so over a kilobyte of ids and mask."""

    def held(count):
        config = config_for(
            tiny_model, tmp_path / "run", [{"prompt": f"{n}", "completion": "a" * 200} for n in range(count)]
        )
        objective = SFTObjective(config)
        tracemalloc.start()
        data = SupervisedData(config.data, objective)
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert len(data.training) == count
        return size

    held(1)
    assert held(330) - held(30) < 300 * 200


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data.path null", "no data to train on"),
        ("--model null", "no model to train"),
        ("--data.eval_size 7", "leaves nothing to train on"),
        ("--data.eval_split test", "data.eval_split needs a Hub data set or a folder"),
        ("--data.max_length 2", "Every example of"),
        ("--load_best_model_at_end", "needs a held-out set"),
        ("--rollout.group_size 2", "no such setting"),
    ],
)
def test_a_mistake_is_named_before_the_weights_load(tiny_model, tmp_path, capsys, flags, message):
    write_rows(tmp_path / "rows.jsonl", ROWS)
    given = ["--model", tiny_model, "--data.path", str(tmp_path / "rows.jsonl"), "--output_dir", str(tmp_path / "run")]
    assert main(["sft", *given, *flags.split()]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and "Loading the weights" not in printed.out
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two ranks need two GPUs, or none")
@pytest.mark.parametrize("kind", ["ddp", "zero3"])
def test_two_ranks_end_with_the_best_model_of_one(tiny_model, tmp_path, kind):
    """An epoch's last batch has one example, so one rank has none. The highest loss counts as best: the first."""
    settings = {"optim": {"learning_rate": 0.05, "adam_epsilon": 1.0}, "data": {"eval_size": 3}, "max_steps": 3}
    settings |= {"eval_steps": 1, "load_best_model_at_end": True, "greater_is_better": True}
    train(tiny_model, tmp_path / "one", **settings)
    run([*launcher(kind), "-m", "grpo", "sft", "--config", "one/config.yaml", "--output_dir", "two"], tmp_path)
    folders = [tmp_path / "one", tmp_path / "two"]
    assert [json.loads((folder / "run.json").read_text())["best"]["step"] for folder in folders] == [1, 1]
    one, two = ([row["eval/loss"] for row in metrics(folder)] for folder in folders)
    assert two == pytest.approx(one, rel=1e-5)
    torch.testing.assert_close(
        *(load_file(folder / "final/model.safetensors") for folder in folders), rtol=0, atol=1e-6
    )
