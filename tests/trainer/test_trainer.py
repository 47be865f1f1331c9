import asyncio
import gzip
import json
import math
import os
import signal

import pytest
import torch
import yaml
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from grpo import GRPOConfig, GRPOTrainer
from grpo.runtime.config import read_yaml
from grpo.runtime.errors import RunError, UserError
from grpo.runtime.run_folder import RunFolder
from grpo.trainer.plan import Given
from grpo.trainer.trainer import CommandTrainer
from tests import tiny
from tests.runs import ROWS, assert_same_run, low_ids, make_trainer, metrics, read_lines, rollouts, train

HELD_OUT = {"data": {"eval_size": 2}}


class At(TrainerCallback):
    """Does something at the end of one step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == self.step:
            self.action(control, model)


def test_a_run_learns_and_leaves_the_documented_folder(tiny_model, tmp_path, capsys):
    trainer = train(tiny_model, tmp_path, max_steps=20, save_steps=8, eval_steps=15, **HELD_OUT)
    before, *steps = metrics(tmp_path)
    assert steps[-1]["eval/reward"] > before["eval/reward"] + 0.15
    assert [row["step"] for row in metrics(tmp_path) if "eval/reward" in row] == [0, 15, 20]
    responses = rollouts(tmp_path)
    for step, row in enumerate(steps, 1):
        batch = [one for one in responses if one["step"] == step]
        assert row["reward"] == pytest.approx(sum(low_ids([one["completion_ids"] for one in batch])) / 8)
        assert row["completions/mean_length"] == sum(len(one["completion_ids"]) for one in batch) / 8
        assert {version for one in batch for version in one["versions"]} == {step - 1}
        assert (row["step"], row["staleness/max"], row["groups/started"], row["groups/trained"]) == (
            step,
            0,
            2 * step,
            2 * step,
        )
        assert row["sampling/logprob_gap"] < 1e-4
        assert {"reward_std", "loss", "grad_norm", "entropy", "step_time"} <= row.keys()
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-16", "step-20", "step-8"]
    facts = json.loads((tmp_path / "run.json").read_text())
    assert [facts[key] for key in ("format_version", "engine", "precision", "world_size", "zero_stage")] == [
        3,
        "local",
        "fp32",
        1,
        0,
    ]
    assert GRPOConfig(**yaml.safe_load((tmp_path / "config.yaml").read_text())) == trainer.args
    final = AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    assert all(weight.equal(trainer.model.state_dict()[name].cpu()) for name, weight in final.state_dict().items())
    assert AutoTokenizer.from_pretrained(tmp_path / "final").chat_template
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("ETA", "prompt: Question", f"{steps[-1]['eval/reward']:.3f}", "before"))


@pytest.mark.parametrize("kind", ["gpt2", "mamba"])
def test_the_learner_trains_on_the_ids_and_distribution_that_were_sampled(kind, tmp_path, capsys):
    """With dropout, shipped sampling defaults, pad sampled mid-response, and several stop tokens."""
    model, tokenizer, stops = tiny.make_model(kind), tiny.make_tokenizer(), [tiny.EOS, *range(8)]
    model.generation_config.update(eos_token_id=stops)
    likeliest = tiny.plain_distributions(model, tokenizer.encode("assistant:"), [0])[0, 8:256].argmax().item() + 8
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(likeliest)
    model.config.pad_token_id = model.generation_config.pad_token_id = likeliest
    vars(model.generation_config).update(top_k=2, repetition_penalty=2.0, temperature=0.1)
    rollout = {"temperature": 0.7, "group_size": 16, "prompts_per_step": 7, "max_completion_length": 24}
    train(model.train(), tmp_path, arguments={"processing_class": tokenizer}, max_steps=1, rollout=rollout)
    assert capsys.readouterr().out.count("takes the plain path") == (kind == "mamba")
    responses, plain, entropy = rollouts(tmp_path), tiny.make_model(kind), 0
    tokens = sum(len(one["completion_ids"]) for one in responses)
    for one in responses:
        ids = one["completion_ids"]
        logprobs = tiny.plain_logprobs(plain, one["prompt_ids"], ids, 0.7)
        assert logprobs.tolist() == pytest.approx(one["logprobs"], abs=1e-4)
        assert one["prompt_ids"].count(tiny.BOS) == 1
        assert one["loss_mask"] == [1] * len(ids)
        assert one["finish_reason"] == ("stop" if ids[-1] in stops else "length")
        distributions = tiny.plain_distributions(plain, one["prompt_ids"], ids, 0.7)
        entropy -= (distributions.exp() * distributions).sum().item() / tokens
        (-one["advantage"] * logprobs.sum() / tokens).backward()
    (row,) = metrics(tmp_path)
    assert row["grad_norm"] == pytest.approx(tiny.take_gradient(plain).norm().item(), rel=1e-4)
    assert row["sampling/logprob_gap"] < 1e-5
    assert row["entropy"] == pytest.approx(entropy, rel=1e-4)
    assert any(model.config.pad_token_id in one["completion_ids"][:-1] for one in responses)
    assert len({one["completion_ids"][-1] for one in responses if one["finish_reason"] == "stop"}) > 1
    assert any(
        tokenizer.encode(one["completion"], add_special_tokens=False) != one["completion_ids"] for one in responses
    )
    assert json.loads((tmp_path / "final/generation_config.json").read_text())["eos_token_id"] == stops


def test_responses_differ_and_a_seed_repeats_a_run(tiny_model, tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        train(tiny_model, tmp_path / name, rows=ROWS[:1], seed=seed, optim={"learning_rate": 0})
    assert_same_run(tmp_path / "a", tmp_path / "b")
    responses = rollouts(tmp_path / "a") + rollouts(tmp_path / "c")
    assert len({tuple(one["completion_ids"]) for one in responses}) == len(responses) == 32


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"lora": {"rank": 2}, "loss": {"beta": 0.1}},
        {"loss": {"beta": 0.1}, "optim": {"num_iterations": 2, "warmup_steps": 4}},
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(tiny_model, tmp_path, settings):
    train(tiny_model, tmp_path / "whole", max_steps=6, **settings)
    train(tiny_model, tmp_path / "parts", max_steps=3, resume=True, **settings)
    train(tiny_model, tmp_path / "parts", max_steps=6, resume=True, **settings)
    train(tiny_model, tmp_path / "parts", max_steps=6, resume=True, **settings)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    first_epoch = [one["prompt_id"] for one in rollouts(tmp_path / "parts")[::4]][:7]
    assert sorted(first_epoch) == list(range(7))


@pytest.mark.parametrize("moment", ["generation", "backward", "update", "evaluation"])
def test_ctrl_c_saves_the_last_whole_step(tiny_model, tmp_path, moment):
    settings = {"max_steps": 4, "eval_steps": 2, **HELD_OUT}
    train(tiny_model, tmp_path / "whole", **settings)
    trainer = make_trainer(tiny_model, tmp_path / "cut", **settings)
    at_step, pressed = {"generation": 1, "backward": 2, "update": 2, "evaluation": 2}[moment], []

    def press(*_):
        if trainer.state.global_step == at_step and not pressed:
            pressed.append(True)
            os.kill(os.getpid(), signal.SIGINT)

    if moment == "backward":
        trainer.model.model.norm.weight.register_hook(press)
    elif moment == "update":
        trainer._learner.sharding.optimizer.register_step_pre_hook(press)
    else:
        trainer.model.model.norm.register_forward_hook(press)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    saved = at_step + (moment == "update")
    assert RunFolder(tmp_path / "cut").checkpoints.steps() == [saved]
    assert [row["step"] for row in metrics(tmp_path / "cut")] == list(range(saved + 1))
    if moment in ("generation", "update"):
        trainer = make_trainer(tiny_model, tmp_path / "cut", resume=True, **settings)
    trainer.train()
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def test_a_run_is_never_overwritten_by_accident(tiny_model, tmp_path):
    waiting = make_trainer(tiny_model, tmp_path)
    train(tiny_model, tmp_path)
    before = metrics(tmp_path)
    for attempt, message in (
        (
            lambda: CommandTrainer(GRPOConfig(output_dir=tmp_path), Given(tiny_model, low_ids, ROWS)),
            "already holds a run",
        ),
        (waiting.train, "already holds a run"),
        (lambda: make_trainer(tiny_model, tmp_path, resume=True, max_steps=1), "already at step 2"),
        (lambda: make_trainer(tiny_model, tmp_path, resume=True, seed=5), "seed = 5"),
        (lambda: make_trainer(tiny_model, tmp_path, resume=True, lora={"rank": 2}), "lora.rank = 2"),
        (lambda: make_trainer(tiny_model, tmp_path, rows=ROWS[:3], resume=True), "7 training prompts"),
    ):
        with pytest.raises(UserError, match=message):
            attempt()
    with RunFolder(tmp_path).locked(), pytest.raises(UserError, match="Another process"):
        train(tiny_model, tmp_path, resume=True)
    assert metrics(tmp_path) == before


def test_small_updates_survive_bf16(tiny_model, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.bfloat16)
    start = {name: weight.float() for name, weight in model.state_dict().items()}
    train(model, tmp_path, precision="bf16", max_steps=1, optim={"learning_rate": 1e-6})
    masters = RunFolder(tmp_path).checkpoints.load(1)["learner"]["weights"]
    moves = torch.cat([(w - start[name.removeprefix("model.")]).flatten() for name, w in masters.items()])
    # Adam's first step moves every weight by the learning rate, as it would in fp32.
    assert moves.abs().median().item() == pytest.approx(1e-6, rel=0.05)


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_an_adapter_leaves_the_base_untouched(tiny_model, tmp_path, precision, dtype):
    trainer = train(tiny_model, tmp_path, precision=precision, lora={"rank": 2})
    weights = {
        name.replace(".base_layer", ""): w.cpu() for name, w in trainer.model.get_base_model().state_dict().items()
    }
    assert all(weights[name].equal(w.to(dtype)) for name, w in load_file(f"{tiny_model}/model.safetensors").items())
    assert all(w.any() and w.dtype == dtype for name, w in weights.items() if "lora_B" in name)
    loaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "final", dtype=dtype)
    for weight in loaded.parameters():  # PEFT widens an adapter to fp32
        weight.data = weight.data.to(dtype)
    assert tiny.plain_logprobs(loaded, [1, 2], [3, 4]).equal(tiny.plain_logprobs(trainer.model.cpu(), [1, 2], [3, 4]))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("start", ["model", "new adapter", "trained adapter"])
def test_kl_is_zero_at_the_first_step(tiny_model, tmp_path, start, precision):
    model, arguments = tiny_model, {}
    if start == "new adapter":
        arguments = {"peft_config": LoraConfig(r=2)}
    if start == "trained adapter":
        train(tiny_model, tmp_path / "earlier", lora={"rank": 2}, optim={"learning_rate": 0.1})
        model = tmp_path / "earlier/final"
    train(model, tmp_path / "run", arguments=arguments, loss={"beta": 0.1}, precision=precision)
    first, second = metrics(tmp_path / "run")
    assert first["kl"] < 1e-9 < 1e-5 < second["kl"]
    assert (tmp_path / "run/final/adapter_config.json").exists() == (start != "model")
    if start == "trained adapter" and precision == "fp32":
        one, adapter = rollouts(tmp_path / "run")[0], AutoPeftModelForCausalLM.from_pretrained(model)
        expected = tiny.plain_logprobs(adapter, one["prompt_ids"], one["completion_ids"])
        assert one["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


def test_the_default_learning_rate_is_higher_for_an_adapter(tiny_model, tmp_path):
    trainers = [
        make_trainer(tiny_model, tmp_path, lora={"rank": rank}, optim={"learning_rate": None}) for rank in (0, 2)
    ]
    assert [trainer.args.optim.learning_rate for trainer in trainers] == [1e-6, 1e-5]


def test_repeated_nan_stops_the_run_with_the_checkpoint_intact(tiny_model, tmp_path):
    poison = At(3, lambda _, model: model.model.norm.weight.data.fill_(math.nan))
    with pytest.raises(RunError, match="not finite"):
        train(tiny_model, tmp_path, arguments={"callbacks": [poison]}, max_steps=20, save_steps=2, save_total_limit=1)
    assert [(row["skipped_updates"], row["loss"]) for row in metrics(tmp_path)[3:]] == [(1, None), (2, None)]
    checkpoints = RunFolder(tmp_path).checkpoints
    assert checkpoints.steps() == [2]
    assert all(weight.isfinite().all() for weight in checkpoints.load(2)["learner"]["weights"].values())


def test_weights_that_are_not_finite_never_become_the_final_model(tiny_model, tmp_path):
    poison = At(2, lambda _, model: model.model.norm.weight.data.fill_(math.nan))
    with pytest.raises(RunError, match="not saved"):
        train(tiny_model, tmp_path, arguments={"callbacks": [poison]}, max_steps=3)
    assert not (tmp_path / "final").exists()


def test_a_crash_between_updates_loses_no_step(tiny_model, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tiny_model, tmp_path / "cut", arguments={"callbacks": [At(1, lambda *_: 1 / 0)]})
    assert RunFolder(tmp_path / "cut").checkpoints.steps() == [1]
    train(tiny_model, tmp_path / "cut", resume=True)
    train(tiny_model, tmp_path / "whole")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def test_a_resume_refuses_a_trained_model_as_the_kl_reference(tiny_model, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    train(model, tmp_path, loss={"beta": 0.1})
    with pytest.raises(UserError, match="KL reference"):
        train(model, tmp_path, loss={"beta": 0.1}, resume=True, max_steps=3)


def test_unscored_groups_are_replaced_and_counted(tiny_model, tmp_path):
    def picky(completion_ids, answer, **_):
        return [None] * 4 if answer[0] == "001" else [math.nan, *low_ids(completion_ids[1:])]

    train(tiny_model, tmp_path, picky, max_steps=1, data={"shuffle_dataset": False})
    (row,) = metrics(tmp_path)
    assert [row[f"groups/{fate}"] for fate in ("started", "trained", "dropped/unscored", "held")] == [3, 2, 1, 0]
    assert (row["rewards/missing"], row["rewards/picky/failures"]) == (2, 2)
    missing = [(one["prompt_id"], one["advantage"]) for one in rollouts(tmp_path) if one["reward"] is None]
    assert missing == [(0, None), (2, None)]


def test_rewards_that_never_score_stop_the_run_and_save_it(tiny_model, tmp_path):
    def breaks(completion_ids, trainer_state, **_):
        return low_ids(completion_ids) if trainer_state.global_step < 1 else {}["the key"]

    with pytest.raises(RunError, match=r"(?s)in breaks.*KeyError: 'the key'"):
        train(tiny_model, tmp_path / "raises", [low_ids, breaks])
    assert RunFolder(tmp_path / "raises").checkpoints.steps() == [1]
    with pytest.raises(RunError, match="fewer than two rewards"):
        train(tiny_model, tmp_path / "none", lambda completions: [None] * len(completions))
    train(tiny_model, tmp_path / "none")  # it left nothing to lose, so the folder can be used again


def test_as_from_a_notebook(tiny_model, tmp_path):
    """Inside a running event loop, with a closure in worker processes, a Dataset and a callback."""
    bonus = 3.0
    stop = At(2, lambda control, _: setattr(control, "should_training_stop", True))
    config = GRPOConfig(output_dir=tmp_path / "run", rollout={"max_completion_length": 4}, reward_weights=[1, 2])
    rewards, rows = [low_ids, lambda completions, **_: [bonus] * len(completions)], Dataset.from_list(ROWS)

    async def cell():
        trainer = GRPOTrainer(tiny_model, rewards, config, rows, rows.select([0]), callbacks=[stop])
        trainer.train()
        trainer.save_model(tmp_path / "saved")

    asyncio.run(cell())
    last = metrics(tmp_path / "run")[-1]
    assert (last["step"], last["eval/rewards/<lambda>/mean"]) == (2, 3)
    assert last["reward"] == pytest.approx(last["rewards/low_ids/mean"] + 6)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "saved").config.model_type == "llama"


def test_rollouts_past_the_cap_are_a_sample_of_whole_groups(tiny_model, tmp_path):
    train(tiny_model, tmp_path, rows=ROWS[:1], max_steps=1, rollout={"prompts_per_step": 8}, max_logged_tokens=300)
    # A response has 27 prompt tokens and up to 8 of its own, so 300 tokens hold two groups of four.
    assert [one["group_id"] for one in read_lines(tmp_path / "rollouts/step-000001.jsonl")] == [0] * 4 + [4] * 4


def test_trackers_get_the_metrics(tiny_model, tmp_path, monkeypatch):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    summaries = []
    read_wandb = At(2, lambda *_: summaries.append(wandb.run.summary["reward"]))
    train(tiny_model, tmp_path, arguments={"callbacks": [read_wandb]}, report_to=["wandb", "tensorboard"])
    wandb.teardown()
    rewards = [row["reward"] for row in metrics(tmp_path)]
    assert summaries == pytest.approx(rewards[:1])
    assert b"sampling/logprob_gap" in next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("reward")
    assert ([event.step for event in events], [event.value for event in events]) == ([1, 2], pytest.approx(rewards))


def test_a_step_logs_its_phases_and_is_traced_when_asked(tiny_model, tmp_path):
    train(tiny_model, tmp_path, profile_steps=[2])
    phases = {"rollout": ["prefill", "decode", "rewards"], "learn": ["forward", "backward", "optimizer"]}
    for row in metrics(tmp_path):
        assert all(0 < row[f"time/{half}/{name}"] < row[f"time/{half}"] for half in phases for name in phases[half])
        assert row["tokens_per_second"] * row["step_time"] == pytest.approx(8 * row["completions/mean_length"])
    (trace,) = (tmp_path / "profiles").iterdir()
    names = {event.get("name") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]}
    assert trace.name == "step-2.json.gz"
    assert {"prefill", "decode", "forward", "backward", "optimizer", "aten::mm"} <= names


def test_a_trace_that_cannot_be_written_costs_no_step(tiny_model, tmp_path, capsys):
    blocks = At(1, lambda *_, **__: (tmp_path / "profiles").touch())
    train(tiny_model, tmp_path, profile_steps=[2], arguments={"callbacks": [blocks]})
    assert [row["step"] for row in metrics(tmp_path)] == [1, 2]
    assert "Cannot write" in capsys.readouterr().out


def test_a_weight_that_is_frozen_or_hooked_mid_run_is_treated_so(tiny_model, tmp_path):
    model, seen = AutoModelForCausalLM.from_pretrained(tiny_model), []
    frozen, hooked = (layer.mlp.up_proj.weight for layer in model.model.layers)

    def intervene(*_, **__):
        seen.append(frozen.requires_grad_(False).clone())
        hooked.register_hook(seen.append)

    train(model, tmp_path, arguments={"callbacks": [At(1, intervene)]}, optim={"tokens_per_micro_batch": 40})
    assert frozen.equal(seen[0])
    assert len(seen) > 2 and all(gradient is not None for gradient in seen)  # one for each micro-batch


def test_the_run_goes_on_after_a_reward_hangs(tiny_model, tmp_path):
    def hangs_once(completion_ids, answer, **_):
        signal.signal(signal.SIGALRM, signal.SIG_IGN)  # as a checker's own timeout does, on a main thread only
        return [9**9**9**9] if answer[0] == "000" else [len(set(ids)) for ids in completion_ids]

    train(tiny_model, tmp_path, hangs_once, scoring={"workers": 1, "timeout": 2}, data={"shuffle_dataset": False})
    assert [row["rewards/hangs_once/failures"] for row in metrics(tmp_path)] == [4, 0]


def test_a_name_that_looks_like_a_number_is_read_back_as_text(tiny_model, tmp_path):
    train(tiny_model, tmp_path, run_name="1e-5", max_steps=1)
    assert read_yaml(tmp_path / "config.yaml")["run_name"] == "1e-5"
