"""Whole runs on real ranks."""

import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from grpo.cli import main
from grpo.rollout.engines.vllm.hosts import free_port
from grpo.runtime.run_folder import RunFolder
from tests import tiny
from tests.ranks.launching import ACCELERATE, launcher, make_project, run
from tests.runs import ROOT, assert_same_run, is_alive, kill_ranks, metrics, processes_in, rollouts, train, wait_for
from tests.servers import CPU_VLLM, TEMPERATURE
from tests.versions import (
    LONG_TAILED,
    assert_each_token_is_of_its_version,
    assert_every_group_is_accounted_for,
    models_by_version,
)

slow = pytest.mark.slow
pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two ranks need two GPUs, or none")
# A large epsilon keeps Adam from magnifying rounding.
STEADY = {"optim": {"learning_rate": 0.05, "adam_epsilon": 1.0}, "loss": {"beta": 0.1}}
STALLING = """
import pathlib, time
def low_ids(completion_ids, trainer_state, **_):
    if trainer_state.global_step == 2:
        pathlib.Path("stalled").touch()
        time.sleep({seconds})
    return [-sum(ids) / len(ids) / 260 for ids in completion_ids]
"""


def final_weights(folder):
    return load_file(next(folder.glob("final/*.safetensors")))


def assert_close_runs(folder, other):
    assert [one["completion_ids"] for one in rollouts(folder)] == [one["completion_ids"] for one in rollouts(other)]
    for key in ("grad_norm", "loss", "kl"):
        ours, theirs = ([row[key] for row in metrics(path) if row["step"]] for path in (folder, other))
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-6)
    torch.testing.assert_close(final_weights(folder), final_weights(other), rtol=0, atol=1e-6)


def started(command, folder):
    return subprocess.Popen(
        list(map(str, command)),
        cwd=folder,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),  # a background job ignores it
    )


@slow
@pytest.mark.parametrize(
    ("rank", "stages"),
    [
        (0, [("zero3", 2), ("fsdp", 3), ("zero2", 3)]),
        (4, [("zero2", 2), ("ddp", 2), ("zero3", 3), ("fsdp", 2)]),
        (0, [("ddp", 2), ("zero1", 2), ("zero3_offload", 2), ("zero3", 1)]),
    ],
    ids=["all weights", "an adapter", "the other layouts"],
)
def test_a_run_that_changes_its_ranks_at_each_step_equals_one_process(tiny_model, tmp_path, rank, stages):
    if 0 < torch.cuda.device_count() < 3:
        pytest.skip("needs 3 GPUs, or none")
    settings, folder = {**STEADY, "lora": {"rank": rank}}, tmp_path / "run"
    arguments = make_project(tmp_path, tiny_model, resume=True, **settings)
    for path in (folder, tmp_path / "alone"):
        train(tiny_model, path, max_steps=1, **settings)
    for step, (kind, ranks) in enumerate(stages, 2):
        printed = run([*launcher(kind, ranks), *arguments, "--max_steps", step], tmp_path)
        stage, facts = int(kind[4]) if "zero" in kind else 0, RunFolder(folder).facts()
        assert (facts["world_size"], facts["zero_stage"], facts["fast_path"]) == (ranks, stage, True)
        name = {"ddp": "DDP", "fsdp": "FSDP2"}.get(kind, f"ZeRO-{stage}")
        assert " ".join(printed.split()).count(f"under {name}") == 1
        assert f"({ranks} rank" in " ".join(printed.split())
        train(tiny_model, tmp_path / "alone", resume=True, max_steps=step, **settings)
        assert_close_runs(folder, tmp_path / "alone")
        (AutoPeftModelForCausalLM if rank else AutoModelForCausalLM).from_pretrained(folder / "final")
    for path in (folder, tmp_path / "alone"):
        train(tiny_model, path, resume=True, max_steps=step + 1, **settings)
    assert_close_runs(folder, tmp_path / "alone")


@slow
@pytest.mark.parametrize(
    ("kind", "precision", "rank"),
    [("ddp", "fp16", 0), ("zero1", "bf16", 0), ("zero2", "fp16", 4), ("zero3", "bf16", 0), ("fsdp", "bf16", 0)],
)
def test_in_half_precision_a_resume_is_exact_and_final_is_the_export(tiny_model, tmp_path, kind, precision, rank):
    arguments = make_project(tmp_path, tiny_model, precision=precision, lora={"rank": rank}, loss={"beta": 0.1})
    command = [*launcher(kind), *arguments, "--save_steps", 1]
    run(command, tmp_path)
    shutil.copytree(tmp_path / "run", tmp_path / "whole")
    shutil.rmtree(tmp_path / "run/checkpoints/step-2")
    shutil.rmtree(tmp_path / "run/final")
    run([*command, "--resume", "true"], tmp_path)
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    flags = ["--model", tmp_path / "run", "--output_dir", tmp_path / "exported/final", "--merge", not rank]
    assert main(["export", *map(str, flags)]) == 0
    torch.testing.assert_close(final_weights(tmp_path / "exported"), final_weights(tmp_path / "run"), rtol=0, atol=0)


@slow
@pytest.mark.parametrize("kind", ["ddp", "zero3"])
def test_a_long_rollout_does_not_trip_the_collectives_timeout(tiny_model, tmp_path, kind):
    slow_reward = STALLING.format(seconds=20)
    arguments = make_project(tmp_path, tiny_model, slow_reward, ddp_timeout=10, data={"eval_size": 1})
    run([*launcher(kind), *arguments], tmp_path)
    assert "eval/reward" in metrics(tmp_path / "run")[-1]


@slow
@pytest.mark.parametrize(("kind", "rank"), [("zero3", 1), ("ddp", 1), ("zero2", 0)])
def test_a_rank_that_fails_ends_all_with_its_own_error(tiny_model, tmp_path, kind, rank):
    (tmp_path / "faulty.py").write_text(f"""
import itertools, os, sys
from grpo.cli import main
from grpo.models.policy import Policy
forward, passes = Policy.forward, itertools.count()
def faulty(*arguments, **keywords):
    if os.environ["RANK"] == "{rank}" and os.path.exists("run/rollouts/step-000002.jsonl"):
        raise MemoryError("this card is full")
    return forward(*arguments, **keywords)
Policy.forward = faulty
sys.exit(main(["train", *sys.argv[1:]]))
""")
    _, *arguments = make_project(tmp_path, tiny_model, max_steps=4, save_steps=1)
    printed = run([*launcher(kind), "faulty.py", *arguments], tmp_path, succeeds=False)
    assert "MemoryError: this card is full" in printed
    assert (f"error: Rank {rank} failed. MemoryError: this card is full" in printed) == bool(rank)
    assert "Connection closed" not in printed
    assert RunFolder(tmp_path / "run").checkpoints.steps()[-1] == 2


@slow
def test_a_mistake_is_said_once(tiny_model, tmp_path):
    arguments = make_project(tmp_path, tiny_model, data={"path": "absent.json"})
    printed = run([*launcher("zero2"), *arguments], tmp_path, succeeds=False)
    assert printed.count("absent.json") == 1
    assert "grpo/trainer" not in printed


@slow
@pytest.mark.parametrize(("number", "victim"), [(signal.SIGINT, "group"), (signal.SIGKILL, "launcher")])
def test_after_a_signal_the_ranks_save_together_and_end(tiny_model, tmp_path, number, victim):
    arguments = make_project(tmp_path, tiny_model, STALLING.format(seconds=600), max_steps=4, scoring={"workers": 1})
    with started([*launcher("zero3"), *arguments], tmp_path) as process:
        try:
            wait_for(lambda: (tmp_path / "stalled").exists() or process.poll())
            children = processes_in(tmp_path)
            (os.killpg if victim == "group" else os.kill)(process.pid, number)
            process.wait(60)
            wait_for(lambda: not any(is_alive(child.pid) for child in children), 30)
        finally:
            process.kill()
    assert RunFolder(tmp_path / "run").checkpoints.steps() == [2]


@slow
@pytest.mark.parametrize(
    ("flags", "environment", "cause"),
    [
        (["--cpu", "--num_processes=2"], {}, "2 processes were asked for, and this is one plain process"),
        (["--cpu", "--config_file", ROOT / "launch/cpu_zero2.yaml"], {}, "DeepSpeed was asked"),
        (["--num_processes=1"], {"WORLD_SIZE": "2"}, "2 processes were asked for"),
        ([*launcher("zero2")[2:]], {"ACCELERATE_USE_CPU": "true"}, "asks for DeepSpeed"),
        (["--config_file", "own.yaml"], {}, "gradient_accumulation_steps = 4"),
    ],
)
def test_a_launch_that_would_train_in_another_way_is_refused(tiny_model, tmp_path, flags, environment, cause):
    own = yaml.safe_load((ROOT / "launch/cpu_zero2.yaml").read_text())
    own["deepspeed_config"]["gradient_accumulation_steps"] = 4
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(own))
    command = [ACCELERATE, "launch", *flags, *make_project(tmp_path, tiny_model)]
    assert cause in run(command, tmp_path, succeeds=False, env=os.environ | environment)
    assert not (tmp_path / "run").exists()


@slow
def test_a_script_that_every_rank_runs(tiny_model, tmp_path):
    """With a DeepSpeed file of the user's own, full of `auto`, and a second call of `train`."""
    zero = {"stage": 3, "reduce_bucket_size": "auto", "stage3_param_persistence_threshold": "auto"}
    own = {"zero_optimization": zero, "bf16": {"enabled": "auto"}, "gradient_clipping": "auto"}
    (tmp_path / "ds.json").write_text(json.dumps({**own, "train_batch_size": "auto"}))
    (tmp_path / "script.py").write_text(f"""
from tests.runs import kill_ranks, processes_in
from tests.runs import make_trainer
trainer = make_trainer({tiny_model!r}, "run", max_steps=1, **{STEADY!r})
trainer.train()
trainer.args.max_steps = 2
trainer.train()
assert trainer.state.global_step == 2
trainer.save_model("saved/final")
""")
    flags = ["--use_deepspeed", "--deepspeed_config_file=ds.json", "--num_processes=2", "--main_process_port=0"]
    run([ACCELERATE, "launch", *flags, "script.py"], tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
    train(tiny_model, tmp_path / "alone", **STEADY)
    assert_close_runs(tmp_path / "run", tmp_path / "alone")
    torch.testing.assert_close(final_weights(tmp_path / "saved"), final_weights(tmp_path / "run"), rtol=0, atol=0)


@slow
def test_an_adapter_on_the_output_head_is_saved_with_the_head(tiny_model, tmp_path):
    settings = {**STEADY, "lora": {"rank": 2, "target_modules": ["q_proj", "lm_head"]}}
    run([*launcher("zero3"), *make_project(tmp_path, tiny_model, **settings)], tmp_path)
    train(tiny_model, tmp_path / "alone", **settings)
    assert_close_runs(tmp_path / "run", tmp_path / "alone")
    AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/final")


@slow
def test_two_launchers_make_one_run_and_only_the_first_needs_the_data(tiny_model, tmp_path):
    flags = ["--config_file", ROOT / "launch/multi_node.yaml", "--num_processes=2", "--main_process_ip=127.0.0.1"]
    flags += [f"--main_process_port={free_port('127.0.0.1')}"]
    arguments, second = make_project(tmp_path, tiny_model, **STEADY), tmp_path / "second"
    second.mkdir()
    shutil.copy(tmp_path / "c.yaml", second)

    def machine(number, folder):
        own = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": str(number)}
        run([ACCELERATE, "launch", *flags, f"--machine_rank={number}", *arguments], folder, env=os.environ | own)

    with ThreadPoolExecutor() as pool:
        list(pool.map(machine, (0, 1), (tmp_path, second)))
    assert [path.name for path in second.iterdir()] == ["c.yaml"]
    assert RunFolder(tmp_path / "run").facts()["world_size"] == 2
    train(tiny_model, tmp_path / "alone", **STEADY)
    assert_close_runs(tmp_path / "run", tmp_path / "alone")


@slow
def test_zero3_trains_asynchronously_from_vllm_is_killed_and_resumes(served_model, tmp_path):
    rollout = {"engine": "vllm", "temperature": TEMPERATURE, "max_staleness": 2, "vllm": {"executable": CPU_VLLM}}
    settings = {"rollout": rollout | LONG_TAILED, "optim": {"learning_rate": 1e-3}, "save_total_limit": None}
    arguments = make_project(tmp_path, served_model, resume=True, save_steps=1, **settings)
    folder, command = tmp_path / "run", [*launcher("zero3"), *arguments, "--max_steps"]
    with started([*command, 1000], tmp_path) as process:
        try:
            wait_for(lambda: (folder / "rollouts/step-000004.jsonl").exists() or process.poll(), 400)
            children = processes_in(tmp_path)
            kill_ranks(tmp_path)
        finally:
            process.kill()
    wait_for(lambda: not any(is_alive(child.pid) for child in children), 20)
    checkpoints = RunFolder(folder).checkpoints
    step = checkpoints.steps()[-1]
    assert checkpoints.load(step)["scheduler"]["buffer"]["groups"]
    run([*command, step + 4], tmp_path)
    assert_every_group_is_accounted_for(folder)
    assert_each_token_is_of_its_version(folder, models_by_version(served_model, folder))
    assert max(row["staleness/max"] for row in metrics(folder)) in (1, 2)


@slow
def test_zero3_sends_an_adapter_to_vllm_in_bf16(served_model, tmp_path):
    rollout = {"engine": "vllm", "max_staleness": 0, "vllm": {"executable": CPU_VLLM}}
    settings = {"rollout": rollout, "lora": {"rank": 4}, "precision": "bf16", "optim": {"learning_rate": 0.1}}
    run([*launcher("zero3"), *make_project(tmp_path, served_model, max_steps=3, **settings)], tmp_path)
    assert all(row["sampling/logprob_gap"] < 0.1 for row in metrics(tmp_path / "run"))
    base, last = AutoModelForCausalLM.from_pretrained(served_model), rollouts(tmp_path / "run")[-1]
    untrained = tiny.plain_logprobs(base, last["prompt_ids"], last["completion_ids"])
    assert (untrained - torch.tensor(last["logprobs"])).abs().mean() > 0.5
