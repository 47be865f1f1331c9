"""What is decided, and refused, before any weights load."""

import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
from peft import IA3Config, LoraConfig
from transformers import AutoConfig

from grpo.cli.train import read_config
from grpo.models.config import LoadingConfig
from grpo.models.inspection import inspect_model
from grpo.rollout.config import VllmConfig
from grpo.rollout.engines.vllm.gpus import assign_gpus
from grpo.rollout.engines.vllm.hosts import free_port, serve_command, serve_environment
from grpo.rollout.engines.vllm.plan import Demand
from grpo.rollout.engines.vllm.registry import listed_architectures
from grpo.runtime.errors import UserError
from tests import tiny, tiny_vision
from tests.runs import make_trainer, train
from tests.servers import CPU_VLLM, make_plan


@pytest.mark.parametrize(
    ("gpus", "settings", "expected"),
    [
        ("a", {}, ["a"]),
        ("ab", {}, ["b"]),
        ("abcd", {}, ["b", "c", "d"]),
        ("abcd", {"servers": 1}, ["b"]),
        ("abcde", {"tensor_parallel_size": 2}, ["bc", "de"]),
        ("ab", {"tensor_parallel_size": 2}, ["ba"]),
        ("abcd", {"gpus": [3, 2]}, ["d", "c"]),
        ("", {"servers": 2}, ["", ""]),
        ("ab", {"gpus": [2]}, "from 0 to 1"),
        ("ab", {"gpus": [1, 1]}, "name each once"),
        ("ab", {"servers": 3}, "take 3 GPUs, and there are 2"),
        ("abcd", {"gpus": [1, 2, 3], "tensor_parallel_size": 2}, "take 2 GPUs, and there are 3"),
        ("", {"tensor_parallel_size": 2}, "need GPUs"),
    ],
)
def test_gpus(gpus, settings, expected):
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            assign_gpus(VllmConfig(**settings), list(gpus), learners=[0])
    else:
        assert assign_gpus(VllmConfig(**settings), list(gpus), learners=[0]) == list(map(list, expected))


@pytest.mark.parametrize(("visible", "theirs", "staleness"), [("5", "5", 0), ("5, GPU-7", "GPU-7", 2)])
def test_auto_takes_vllm_beside_a_gpu(tiny_model, monkeypatch, visible, theirs, staleness):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible.count(",") + 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # a CUDA build may go by the count
    for name, value in {"CUDA_VISIBLE_DEVICES": visible, "RANK": "0", "TORCHELASTIC_USE_AGENT_STORE": "True"}.items():
        monkeypatch.setenv(name, value)
    plan = make_plan(tiny_model, LoraConfig(r=4, rank_pattern={"q_proj": 20}), "cuda:0", "bf16", engine="auto")
    command, environment = " ".join(serve_command(plan, plan.gpus[0], "m", 0.5)), serve_environment(plan, plan.gpus[0])
    assert (plan.max_staleness, "--enable-sleep-mode" in command) == (staleness, not staleness)
    assert "--max-lora-rank 32" in command
    assert environment["CUDA_VISIBLE_DEVICES"] == theirs
    assert not {"RANK", "TORCHELASTIC_USE_AGENT_STORE"} & environment.keys()
    assert make_plan(tiny_model, engine="auto") is None


@pytest.mark.parametrize(
    ("adapter", "executable", "cause"),
    [
        (None, "no-such-vllm", "no program 'no-such-vllm'"),
        (LoraConfig(lora_bias=True), CPU_VLLM, "with lora_bias"),
        (LoraConfig(r=600), CPU_VLLM, "up to rank 512"),
        (IA3Config(), CPU_VLLM, "LoRA adapters only"),
    ],
)
def test_what_vllm_cannot_do_is_refused_or_goes_to_the_local_engine(tiny_model, capsys, adapter, executable, cause):
    with pytest.raises(UserError, match=cause):
        make_plan(tiny_model, adapter, vllm={"executable": executable})
    assert make_plan(tiny_model, adapter, "cuda:0", "bf16", engine="auto", vllm={"executable": executable}) is None
    assert cause in capsys.readouterr().out


def test_an_adapter_in_fp32_on_a_gpu_is_refused(tiny_model):
    with pytest.raises(UserError, match="half precision only"):
        make_plan(tiny_model, LoraConfig(), "cuda:0", "fp32")


def test_the_text_part_of_a_checkpoint_is_served_alone(tiny_model, tmp_path):
    AutoConfig.for_model("qwen3_5", architectures=["Qwen3_5ForConditionalGeneration"]).save_pretrained(tmp_path)
    source = inspect_model(str(tmp_path), tiny.make_tokenizer()).for_text()
    assert (make_plan(source, precision="bf16").needs_export, make_plan(tiny_model).needs_export) == (True, False)
    with pytest.raises(UserError, match="would ignore an adapter"):
        make_plan(source, LoraConfig(), vllm={"urls": ["127.0.0.1:1"]})


def test_settings_as_people_type_them():
    def read(key, *words):
        return getattr(read_config([f"--rollout.vllm.{key}", *words]).rollout.vllm, key)

    assert read("urls", "localhost:8000", "http://b:1/v1/") == ["http://localhost:8000", "http://b:1"]
    for typed in ('["--max-num-seqs", 64]', '["--max-num-seqs 64"]', "--max-num-seqs 64"):
        assert read("extra_args", typed) == ["--max-num-seqs", "64"]
    assert VllmConfig(extra_args="--a 1 --b").extra_args == ["--a", "1", "--b"]
    assert VllmConfig(extra_args=["--a", {"b": 1}, '--c {"d": 2}']).extra_args == ["--a", '{"b": 1}', "--c", '{"d": 2}']
    for words, message in ((["a:1", "a:1/"], "named twice"), (["http://me:key@a:1"], "VLLM_API_KEY")):
        with pytest.raises(UserError, match=message):
            read("urls", *words)


def test_an_attached_server_is_checked_first(server, served_model, tiny_model, tmp_path, no_weights):
    attached = {"vllm": {"urls": [server]}, "temperature": 0.7}
    for model, settings, message in (
        (served_model, {"rollout": {"vllm": {"urls": [f"127.0.0.1:{free_port('127.0.0.1')}"]}}}, "no working vLLM"),
        (tiny_model, {"rollout": attached}, f"serves {served_model}, and this run trains {tiny_model}"),
        (served_model, {"rollout": {**attached, "temperature": 1, "top_k": 5}}, "--logprobs-mode raw_logprobs"),
        (
            served_model,
            {"rollout": attached, "lora": {"rank": 16}},
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1; --enable-lora --max-lora-rank 16",
        ),
    ):
        with pytest.raises(UserError, match=message):
            make_trainer(model, tmp_path, **settings)


@pytest.mark.parametrize(("status", "kind"), [(2, ValueError), (1, RuntimeError)])
def test_a_server_that_does_not_start_shows_why(tiny_model, tmp_path, status, kind):
    program = tmp_path / "broken"
    lines = ["print('(Core pid=1) ValueError: the cause')", "print('a frame\\n' * 50 + 'see above')", f"exit({status})"]
    program.write_text("\n".join([f"#!{sys.executable}", *lines]))
    program.chmod(0o755)
    with pytest.raises(kind, match=rf"(?s)did not start: it exited with status {status}.*the cause.*see above"):
        train(tiny_model, tmp_path / "run", rollout={"engine": "vllm", "vllm": {"executable": program}})
    assert (tmp_path / "run/logs/vllm-0.log").read_text().count("see above") == 1


@pytest.mark.parametrize(("temperature", "top_p", "is_cut"), [(0.7, 0.9, True), (1, 0.9, False), (0.7, 1, False)])
def test_the_plan_knows_when_log_probs_are_of_a_cut_distribution(tiny_model, temperature, top_p, is_cut):
    assert bool(make_plan(tiny_model, temperature=temperature, top_p=top_p).truncation) == is_cut


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # a CUDA build may go by the count
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")


def command_on_gpu(model, **vllm):
    plan = make_plan(model, None, "cuda:0", "bf16", vllm=vllm)
    return " ".join(serve_command(plan, plan.gpus[0], "m", 0.5))


def test_routing_is_asked_for_where_a_server_can_give_it(two_gpus, tiny_model):
    flag = "--enable-return-routed-experts"
    model = tiny.make_model("deepseek_v3")
    assert flag in command_on_gpu(model)
    assert make_plan(model).architecture.expert_layers == (1,)  # its first layer is dense
    assert not make_plan(model).replays_routing  # on a CPU
    assert flag not in command_on_gpu(model, routing_replay=False)
    assert flag not in command_on_gpu(model, extra_args=["--pipeline_parallel_size=2"])
    assert flag not in command_on_gpu(tiny_model, routing_replay=True)


def test_gated_delta_layers_need_bf16_and_a_limit_on_states(two_gpus):
    model = tiny.make_model("qwen3_5_text")
    assert make_plan(model, None, "cuda:0", "bf16", prompts_per_step=64).max_sequences == 256
    with pytest.raises(UserError, match="gated-delta layers in fp32"):
        make_plan(model)


def test_a_tower_is_loaded_only_for_images(two_gpus):
    source = inspect_model(*tiny_vision.make_vlm("gemma3"))
    assert "--language-model-only" not in command_on_gpu(source)
    assert "--language-model-only" in command_on_gpu(source.for_text())
    with pytest.raises(UserError, match="on a CPU its attention is always causal"):
        make_plan(source)


def test_remote_code_is_trusted_only_if_the_run_trusts_it(two_gpus, tiny_model):
    trusting = inspect_model(tiny_model, loading=LoadingConfig(trust_remote_code=True))
    assert "--trust-remote-code" in command_on_gpu(trusting)
    assert "--trust-remote-code" not in command_on_gpu(tiny_model)


def test_every_expert_counts_towards_a_servers_memory(two_gpus, tmp_path, monkeypatch):
    """Qwen3-30B-A3B's 30.5 billion weights take 57 GiB in bf16, though a token uses a tenth of them."""
    sizes = {"num_hidden_layers": 48, "hidden_size": 2048, "head_dim": 128, "moe_intermediate_size": 768}
    AutoConfig.for_model("qwen3_moe", num_experts=128, **sizes).save_pretrained(tmp_path)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * 2**30))
    source = inspect_model(str(tmp_path), tiny.make_tokenizer())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    plan = make_plan(source, None, "cuda:0", "bf16", vllm={"gpus": [1]})
    assert plan.memory.server.weights == pytest.approx(2 * 30.5e9, rel=0.01)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=40 * 2**30))
    with pytest.raises(UserError, match=r"needs 59\.0 GiB of each of its GPUs, and would get 36\.0"):
        command_on_gpu(source, gpus=[1])
    assert command_on_gpu(source, gpus=[1], extra_args=["--quantization", "fp8"])


@pytest.mark.parametrize(
    ("settings", "other_requests", "expected"),
    [
        ({}, 0, 32),
        ({}, 100, 100),
        ({}, 5000, 1024),
        ({"prompts_per_step": 64}, 100, 512),
        ({"prompts_per_step": 3, "max_staleness": 3, "vllm": {"servers": 2}}, 0, 40),  # 5 of the 9 groups
        ({"vllm": {"max_requests": 20}}, 100, 20),
    ],
)
def test_a_server_is_told_the_real_concurrency(tiny_model, settings, other_requests, expected):
    plan = make_plan(tiny_model, demand=Demand(other_requests=other_requests), **settings)
    command = serve_command(plan, [], "m", 0)
    assert command[command.index("--max-num-seqs") + 1] == str(expected)


def test_a_model_that_the_installed_vllm_lacks_is_known_before_it_loads(two_gpus, tmp_path, capsys):
    listed = listed_architectures(CPU_VLLM)
    assert {"LlamaForCausalLM", "Qwen3_5ForConditionalGeneration"} <= listed
    assert "MllamaForConditionalGeneration" not in listed  # which it names as dropped
    assert listed_architectures(sys.executable) is None or shutil.which("vllm")

    AutoConfig.for_model("rwkv", num_hidden_layers=2, architectures=["RwkvForCausalLM"]).save_pretrained(tmp_path)
    source = inspect_model(str(tmp_path), tiny.make_tokenizer())
    with pytest.raises(UserError, match="no implementation of RwkvForCausalLM"):
        make_plan(source)
    assert make_plan(source, None, "cuda:0", "bf16", engine="auto") is None
    assert "no implementation of RwkvForCausalLM" in capsys.readouterr().out
