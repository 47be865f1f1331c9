"""Servers that the engine starts itself. Each start takes most of a minute."""

import json
import signal
import stat
import subprocess
import sys
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from grpo.models.config import LoadingConfig
from grpo.models.inspection import inspect_model
from grpo.models.loading import load_model
from grpo.rollout.engines.vllm.hosts import serve_command
from grpo.rollout.engines.vllm.inspection import inspect_server
from grpo.rollout.engines.vllm.server import Server
from grpo.runtime.errors import RunError, UserError
from grpo.runtime.run_folder import RunFolder
from tests import tiny
from tests.runs import ROWS, SMALL, is_alive, low_ids, make_trainer, metrics, rollouts, train, wait_for
from tests.servers import (
    CPU_VLLM,
    SHAPE,
    TEMPERATURE,
    assert_updates_arrive,
    make_plan,
    need_gpus,
    own_server,
    running,
    save_model,
)
from tests.versions import (
    LONG_TAILED,
    Versions,
    assert_each_token_is_of_its_version,
    assert_every_group_is_accounted_for,
)

pytestmark = pytest.mark.slow
MANAGED = {"engine": "vllm", "temperature": TEMPERATURE, "vllm": {"executable": CPU_VLLM}}


def api_processes(parent):
    children = (one for one in psutil.Process(parent).children() if one.status() != psutil.STATUS_ZOMBIE)
    return [one for one in children if "serve" in one.cmdline() and any("/.weights-" in word for word in one.cmdline())]


def test_an_untied_model_that_is_only_in_memory(tmp_path):
    model = tiny.make_model(**SHAPE, tie_word_embeddings=False)
    assert_updates_arrive(make_plan(model), model, tmp_path)


def test_an_adapter(tmp_path):
    """Three versions, so that a folder is deleted under a running server."""
    base = save_model(tmp_path / "base", "qwen3", use_sliding_window=False, layer_types=None, sliding_window=None)
    adapter = LoraConfig(r=4, target_modules="all-linear", use_rslora=True, rank_pattern={"q_proj": 12})
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), adapter)
    assert_updates_arrive(make_plan(base, adapter), model, tmp_path, updates=3)


def test_qlora_is_an_adapter_over_the_dequantised_base(served_model, tmp_path):
    """The base as published, which vLLM would load by itself, is another policy."""
    source = inspect_model(served_model, loading=LoadingConfig(quantization="nf4"))
    adapter = LoraConfig(r=4, target_modules="all-linear")
    model = load_model(source, adapter, "fp32")
    published = AutoModelForCausalLM.from_pretrained(served_model)
    ids = torch.arange(100)[None]
    assert (model(ids).logits.log_softmax(-1) - published(ids).logits.log_softmax(-1)).abs().mean() > 0.01
    plan = make_plan(source, adapter)
    assert (plan.delivery, plan.needs_export) == ("lora", True)
    assert_updates_arrive(plan, model, tmp_path)


def test_a_run_with_added_tokens_under_dora(served_model, tmp_path):
    """The vocabulary grows, and the new rows are in both the prompts and the head."""
    added = [f"<new{number}>" for number in range(40)]
    versions = Versions()
    trainer = train(
        served_model,
        tmp_path,
        rows=[{"prompt": "".join(added[number::4])} for number in range(4)],
        arguments={"callbacks": [versions]},
        max_steps=3,
        loading={"added_tokens": added},
        lora={"rank": 4, "use_dora": True},
        optim={"learning_rate": 0.03},
        rollout=MANAGED,
    )
    new_ids = set(trainer.processing_class.convert_tokens_to_ids(added))
    assert max(new_ids) >= AutoConfig.from_pretrained(served_model).vocab_size
    assert new_ids & {token for one in rollouts(tmp_path) if min(one["versions"]) for token in one["completion_ids"]}
    assert_each_token_is_of_its_version(tmp_path, versions.models)
    with pytest.raises(AssertionError):
        assert_each_token_is_of_its_version(tmp_path, dict.fromkeys(versions.models, versions.models[0]))


def test_two_servers_share_the_groups_and_a_killed_one_is_replaced(served_model, tmp_path, monkeypatch):
    homes, generate, versions, killed, inspected = defaultdict(set), Server.generate, Versions(), [], []

    async def recorded(self, request):
        if len(request.prompt_ids) < 100:  # not the probe
            homes[self.version, request.group].add(self.url)
            if self.version == 2 and not killed:
                (api,) = (one for one in api_processes(None) if self.url == f"unix://{one.cmdline()[-1]}")
                killed.extend([self.url, api, *api.children(recursive=True)])
                api.kill()
        return await generate(self, request)

    def after_the_restart(args, state, control, **_):
        """Steps take far less time than a start."""
        if state.global_step == 4:
            wait_for(lambda: len(inspected) == 3, 300)

    async def counted(*arguments):
        version = await inspect_server(*arguments)
        inspected.append(version)
        return version

    monkeypatch.setattr(Server, "generate", recorded)
    monkeypatch.setattr("grpo.rollout.engines.vllm.server.inspect_server", counted)
    versions.on_step_end = after_the_restart
    rollout = {**MANAGED, **LONG_TAILED, "max_staleness": 1, "vllm": {"executable": CPU_VLLM, "servers": 2}}
    train(
        served_model,
        tmp_path,
        arguments={"callbacks": [versions]},
        max_steps=8,
        rollout=rollout,
        optim={"learning_rate": 1e-3},
    )
    assert_every_group_is_accounted_for(tmp_path)
    assert_each_token_is_of_its_version(tmp_path, versions.models)
    assert metrics(tmp_path)[-1]["vllm/restarts"] == 1
    assert all(len(urls - {killed[0]}) <= 1 for urls in homes.values())
    first, last = (
        {url for (version, _), urls in homes.items() if version in span for url in urls} for span in ([0], [5, 6])
    )
    assert len(first) == len(last) == 2
    assert first - last == {killed[0]}
    assert not any(is_alive(one.pid) for one in killed[1:])
    assert not api_processes(None)


def test_a_server_that_keeps_dying_stops_the_run_with_its_log(served_model, tmp_path):
    """The program works once."""
    program = tmp_path / "vllm"
    program.write_text(f'#!/bin/sh\nmkdir "$0.used" && exec {CPU_VLLM} "$@"\necho out of memory\nexit 1\n')
    program.chmod(0o755)

    def kills(completion_ids, trainer_state, **_):
        for api in api_processes(None) if trainer_state.global_step == 1 else []:
            api.kill()
        return low_ids(completion_ids)

    rollout = {**MANAGED, "vllm": {"executable": program, "max_restarts": 2}}
    with pytest.raises(RunError, match=r"(?s)after 2 restarts in a row.*vllm-0\.log.*out of memory"):
        train(served_model, tmp_path / "run", kills, max_steps=9, rollout=rollout)
    assert RunFolder(tmp_path / "run").checkpoints.steps() == [metrics(tmp_path / "run")[-1]["step"]]


def test_after_sigkill_of_the_trainer_no_child_remains_and_it_resumes(served_model, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    rollout = {**SMALL["rollout"], **MANAGED, **LONG_TAILED, "max_staleness": 2}
    settings = {**SMALL, "model": served_model, "rollout": rollout, "save_steps": 3, "output_dir": "run"}
    settings |= {"rewards": ["grpo.rewards:length_penalty"], "data": {"path": "rows.json"}, "lora": {"rank": 2}}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(settings))
    command = [Path(sys.executable).with_name("grpo"), "train", "--config", "c.yaml", "--resume", "--max_steps"]
    with subprocess.Popen([*command, "1000"], cwd=tmp_path) as process:
        try:
            wait_for(lambda: (tmp_path / "run/rollouts/step-000004.jsonl").exists() or process.poll(), 400)
            children = psutil.Process(process.pid).children(recursive=True)
            addresses = {
                one.laddr.ip for child in children for one in child.net_connections() if one.status == "LISTEN"
            }
            (api,) = api_processes(process.pid)
            socket_folder = Path(api.cmdline()[-1]).parent
            assert stat.S_IMODE(socket_folder.stat().st_mode) == 0o700
            assert Path(api.cmdline()[-1]).is_socket()
            assert not list(tmp_path.glob("run/.weights*/**/*.safetensors"))
            folders = [Path(one.cmdline()[-1]) for one in children if "rm -rf" in " ".join(one.cmdline())]
        finally:
            process.send_signal(signal.SIGKILL)
    assert addresses <= {"127.0.0.1"}
    assert len(folders) == 2  # the socket's and the adapter's
    wait_for(lambda: not any(folder.exists() for folder in folders), 20)
    assert len(children) >= 3
    wait_for(lambda: not any(is_alive(child.pid) for child in children), 20)
    steps = RunFolder(tmp_path / "run").checkpoints.steps()[-1] + 4
    subprocess.run([*command, str(steps)], cwd=tmp_path, check=True)
    assert_every_group_is_accounted_for(tmp_path / "run")
    assert not list(tmp_path.glob("run/.weights*"))


def test_the_flags_that_a_stock_server_lacks_are_named(served_model, tmp_path, monkeypatch):
    stock = {"environment": {"VLLM_SERVER_DEV_MODE": "0", "VLLM_API_KEY": "key"}, "without": ["--enable-scale-out"]}
    extra = {"extra_args": ["--max-model-len", "64", "--disable-log-stats"]}
    with own_server(served_model, tmp_path / "log", vllm=extra, **stock) as url:
        with pytest.raises(UserError, match="set VLLM_API_KEY"):
            make_trainer(served_model, tmp_path / "run", rollout={"vllm": {"urls": [url]}})
        monkeypatch.setenv("VLLM_API_KEY", "key")
        named = "--max-model-len 264 or more .it has 64.; --enable-scale-out; no --disable-log-stats.*DEV_MODE=1"
        with pytest.raises(UserError, match=named):
            make_trainer(served_model, tmp_path / "run", rollout={"vllm": {"urls": [url]}})


@pytest.mark.parametrize(
    ("gpus", "delivery", "vllm"),
    [
        (1, "memory", {"gpus": [0]}),
        (1, "files", {"gpus": [0], "delivery": "files"}),
        (1, "lora", {"gpus": [0]}),
        (2, "nccl", {"gpus": [1]}),
        (3, "nccl", {"gpus": [1, 2]}),
        (3, "nccl", {"gpus": [1, 2], "tensor_parallel_size": 2}),
    ],
    ids=["sleep", "sleep with files", "sleep with an adapter", "nccl", "nccl to two servers", "nccl, tensor parallel"],
)
def test_on_gpus(served_model, tmp_path, gpus, delivery, vllm):
    need_gpus(gpus)
    adapter = LoraConfig(r=8, target_modules="all-linear") if delivery == "lora" else None
    model = AutoModelForCausalLM.from_pretrained(served_model).cuda()
    model = get_peft_model(model, adapter) if adapter else model
    plan = make_plan(served_model, adapter, "cuda:0", "bf16", vllm={"executable": "vllm", **vllm})
    assert (plan.delivery, plan.shares_gpu) == (delivery, gpus == 1)
    assert_updates_arrive(plan, model, tmp_path, tolerance=0.25, updates=2)


def test_a_sleeping_server_leaves_the_gpu_to_the_learner(served_model, tmp_path):
    need_gpus(1)
    plan = make_plan(served_model, None, "cuda:0", "bf16", vllm={"executable": "vllm", "gpus": [0]})
    with running(plan, AutoModelForCausalLM.from_pretrained(served_model).cuda(), tmp_path) as (loop, engine):
        loop.run(engine.release())
        free, total = torch.cuda.mem_get_info(0)
    assert free > 0.75 * total


@pytest.mark.parametrize(("prompts", "expected"), [(32, ["256"]), (64, [])])
def test_a_gpu_with_no_memory_plan_is_not_given_more_sequences_than_its_default(tiny_model, prompts, expected):
    plan = make_plan(tiny_model, prompts_per_step=prompts, group_size=8)
    command = serve_command(plan, ["0"], Path("model"), 0.9)
    assert [value for flag, value in pairwise(command) if flag == "--max-num-seqs"] == expected
