"""Experts and their LoRA, against transformers' loop over the experts and PEFT's merged weights."""

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from grpo import GRPOConfig, Learner
from grpo.models.adapters import add_new
from grpo.models.experts import layer
from grpo.models.experts.products import DenseDispatch
from grpo.models.footprint import activation_bytes_per_token
from grpo.models.packing import pack
from grpo.models.policy import Policy
from tests import tiny
from tests.models.experts.mixtures import (
    assert_learns_as,
    each_family,
    make_learner,
    make_mixture,
    make_samples,
    plain_scores,
    with_lora,
)


class Operations(TorchDispatchMode):
    """Notes each operation's name and its tensors' dtypes."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add((func.overloadpacket.__name__, tuple(one.dtype for one in args if torch.is_tensor(one))))
        return func(*args, **(kwargs or {}))


@each_family("gpt_oss")
def test_all_weights_train_as_in_transformers(kind):
    model = make_mixture(kind)
    learner = make_learner(model)
    assert learner.sharding.policy.fast
    assert_learns_as(learner, make_samples(), model)


@each_family("gpt_oss", "qwen3_moe")
def test_lora_trains_as_in_peft(kind):
    """A rank of 3 gives rows that `grouped_mm` cannot take as they are."""
    model = with_lora(make_mixture(kind), rank=3)
    learner = make_learner(model)
    assert learner.sharding.policy.fast
    assert_learns_as(learner, make_samples(), model)
    with learner.model.disable_adapter(), model.disable_adapter():
        sample = make_samples()[0]
        torch.testing.assert_close(learner.logprobs([sample])[0], plain_scores(model, sample), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear"},  # PEFT adapts the router, and doubles the rank of `gate_up_proj`
        {"target_modules": [], "target_parameters": ["experts.down_proj"], "r": 1, "use_rslora": True},
        {"target_modules": ["q_proj"], "modules_to_save": ["experts"]},
    ],
)
def test_a_users_own_adapter_trains_as_in_peft(settings):
    model = tiny.shake(add_new(make_mixture("qwen3_moe"), peft.LoraConfig(**settings), (), None), 0.1).eval()
    assert_learns_as(make_learner(model), make_samples(), model)


def test_experts_with_no_token_get_a_gradient_of_zero():
    model = make_mixture("gpt_oss")
    for one in model.model.layers:
        one.mlp.router.bias.data[[0, 3]] = -1e4
    learner = make_learner(model, tokens_per_micro_batch=16)
    result = assert_learns_as(learner, make_samples(), model)
    assert result.metrics["experts/idle"] == 0.5
    assert result.metrics["experts/max_load"] == 2


@pytest.mark.parametrize("is_fast", [True, False])
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_experts_compute_in_the_runs_precision_and_a_router_in_its_own(precision, dtype, is_fast, tmp_path):
    model = make_mixture("deepseek_v3")
    model.save_pretrained(tmp_path)
    learner = Learner(tmp_path, GRPOConfig(precision=precision), tokenizer=tiny.make_tokenizer(), max_length=100)
    assert learner.sharding.policy.fast
    learner.sharding.policy.fast = is_fast
    with Operations() as operations:
        learner.forward_backward(make_samples()[:1], lambda logprobs: -logprobs / 100)
    assert {dtypes[:2] for name, dtypes in operations.seen if name == "_grouped_mm"} == {(dtype, dtype)}
    assert {dtypes for name, dtypes in operations.seen if name == "topk"} == {(torch.float32,)}
    learner.optim_step(0.1)
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    assert learner.model.get_buffer(bias).cpu().equal(model.get_buffer(bias))


def test_a_small_update_is_not_rounded_away_in_bf16():
    """Added to weights of 1, an update of 2^-12 would vanish. The rest of the product cancels out."""
    model = with_lora(make_mixture("qwen3_moe"), rank=1, alpha=1, target_modules=["experts.down_proj"]).bfloat16()
    wrapper = model.get_base_model().model.layers[0].mlp.experts
    experts = wrapper.base_layer
    with torch.no_grad():
        experts.gate_up_proj.fill_(1)  # each of the 16 inputs of down_proj is then silu(32) * 32 = 1024
        experts.down_proj.fill_(1)[..., ::2] = -1
        wrapper.lora_A.default.weight.fill_(2**-6)
        wrapper.lora_B.default.weight.fill_(2**-6)
    with Policy(model, "bf16").running():
        outputs = wrapper(torch.ones(1, 32).bfloat16(), torch.tensor([[2]]), torch.ones(1, 1))
    assert outputs.tolist() == [[16 * 1024 * 2**-12] * 32]


@torch.no_grad()
def test_the_form_for_cuda_graphs_gives_the_same_and_reads_nothing_on_the_host(monkeypatch):
    model = with_lora(make_mixture("gpt_oss"))
    wrapper = model.get_base_model().model.layers[0].mlp.experts
    inputs = [torch.randn(5, 32), torch.rand(5, 4).argsort()[:, :2], torch.rand(5, 2)]
    expected = wrapper(*inputs)
    monkeypatch.setattr(layer, "dispatch", lambda choices, count, _: DenseDispatch(choices, count))
    with Policy(model).running():
        torch.testing.assert_close(wrapper(*inputs), expected, atol=1e-4, rtol=1e-4)
    with Policy(model.to("meta")).running():
        assert wrapper(*[one.to("meta") for one in inputs]).shape == expected.shape


def test_the_grouped_form_reads_nothing_on_the_host():
    model = with_lora(make_mixture("gpt_oss")).to("meta", torch.bfloat16)
    wrapper = model.get_base_model().model.layers[0].mlp.experts
    with Policy(model, "bf16").running(), torch.device("meta"):
        outputs = wrapper(torch.empty(8, 32).bfloat16(), torch.empty(8, 2).long(), torch.empty(8, 2))
        outputs.sum().backward()


def saved_bytes(policy, length):
    """What autograd keeps of a sample with one trained token, less the weights."""
    weights = {weight.untyped_storage().data_ptr() for weight in policy.parameters()}
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        policy(pack([tiny.make_sample(torch.arange(length), [1])], budget=length)[0])
    return sum(tensor.untyped_storage().nbytes() for address, tensor in kept.items() if address not in weights)


@each_family("gpt_oss")
def test_the_memory_estimate_is_near_what_a_pass_keeps(kind):
    sizes = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 128, "moe_intermediate_size": 96}
    sizes |= {"deepseek_v3": {"head_dim": 4}, "granitemoehybrid": {"mamba_d_head": 32}}.get(kind, {})
    policy = make_learner(make_mixture(kind, **sizes), "bf16").sharding.policy
    measured = (saved_bytes(policy, 128) - saved_bytes(policy, 64)) / 64
    print("RATIO", kind, activation_bytes_per_token(policy, checkpointing=False, in_arena=False) / measured, measured)
    assert 0.85 < activation_bytes_per_token(policy, checkpointing=False, in_arena=False) / measured < 1.3
