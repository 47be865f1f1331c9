import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface

from grpo.learner.sharding.masters import Masters
from grpo.models.accumulation import accumulating_layers
from grpo.models.activation_arena import ActivationArena
from grpo.models.forwards import checkpointed_layers, replaced
from grpo.models.kernels import Kernels
from grpo.models.mixing.interface import IMPLEMENTATION, Mixing, mixing_by
from grpo.models.packing import PADDING, build_tree, pack
from grpo.models.parity import choose_path
from grpo.models.policy import Policy
from grpo.models.scores import Scoring
from tests import tiny
from tests.tiny import (
    as_samples,
    make_model,
    make_policy,
    make_sequence,
    plain_distributions,
    random_ids,
    relative_error,
)


def uneven_responses(lead=13, longest=30):
    """Two prompts with a common lead and one without, all longer than the window; a repeat, a prefix, a masked gap."""
    generator = np.random.default_rng(0)
    shared = random_ids(generator, lead)
    prompts = [np.concatenate([shared, random_ids(generator, size)]) for size in (4, 9)] + [random_ids(generator, 11)]
    responses = [make_sequence(prompt, random_ids(generator, size)) for prompt in prompts for size in (1, 7, longest)]
    return [
        *responses,
        make_sequence(prompts[0], responses[2].ids),
        make_sequence(prompts[0], responses[2].ids[:5]),
        make_sequence(prompts[1], random_ids(generator, 6), loss_mask=[1, 1, 0, 0, 1, 1]),
    ]


def assert_matches_plain(policy, responses, budget=10_000, tolerance=1e-5, keeping=nullcontext, plain=None, **options):
    """Log-probs, entropies, and the gradient of a randomly weighted sum of both."""
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(2, int(one.loss_mask.sum()), generator=generator).to(policy.device) for one in responses]
    expected = []
    for response, weight in zip(responses, weights, strict=True):
        logprobs = plain_distributions(plain or policy.model, response.prompt_ids, response.ids, 0.7)
        chosen = logprobs[range(len(response.ids)), response.ids.tolist()]
        scores = torch.stack([chosen, -(logprobs.exp() * logprobs).sum(-1)])[:, response.loss_mask.tolist()]
        (scores * weight).sum().backward()
        expected.append(scores.detach())
    gradient = tiny.take_gradient(plain or policy)
    with policy.running(), replaced(options.pop("layers", {})):
        for batch in pack(as_samples(responses), budget):
            with keeping():
                scores = torch.stack(policy(batch, 0.7, **options))
            (scores * torch.cat([weights[index] for index in batch.indices], 1)).sum().backward()
            assert relative_error(scores, torch.cat([expected[index] for index in batch.indices], 1)) < tolerance
    assert relative_error(tiny.take_gradient(policy), gradient) < tolerance


@pytest.mark.parametrize("kind", [*tiny.FAST, *tiny.RECENT, *tiny.SPARSE])
def test_fast_path_equals_plain_transformers(kind, device):
    model = make_model(kind).to(device)
    policy = make_policy(model)
    assert policy.fast
    assert_matches_plain(policy, uneven_responses())


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2"])
def test_sequences_that_span_many_tiles(kind):
    window = {} if kind == "llama" else {"sliding_window": 300}
    assert_matches_plain(make_policy(make_model(kind, **window)), uneven_responses(lead=530, longest=270))


@pytest.mark.parametrize("kind", tiny.PLAIN)
def test_other_models_take_the_plain_path_and_are_exact(kind):
    policy = Policy(make_model(kind))
    assert choose_path(policy, 200)
    assert not policy.fast
    assert_matches_plain(policy, uneven_responses())


@pytest.mark.parametrize("budget", [1, 25, 60])
def test_a_group_split_over_micro_batches(budget):
    assert_matches_plain(make_policy(make_model("mistral")), uneven_responses(), budget)


def test_adapter_with_dropout():
    adapter = LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.5)
    policy = make_policy(tiny.shake(get_peft_model(make_model("qwen3"), adapter), 0.2).train())
    assert policy.fast
    assert_matches_plain(policy, uneven_responses())


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "mamba", "qwen3_5_text", "gemma4_text", "deepseek_v32"])
def test_activation_checkpointing_keeps_less_and_changes_nothing(kind):
    policy = make_policy(make_model(kind))
    layers = checkpointed_layers(policy)
    assert_matches_plain(policy, uneven_responses(), layers=layers)

    def kept(forwards):
        sizes = []
        with replaced(forwards), torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            policy(pack(as_samples(uneven_responses()), 10_000)[0])
        return sum(sizes)

    assert kept(layers) < 0.7 * kept({})


def test_bf16_is_near_fp32(device):
    policy = make_policy(make_model().to(device), "bf16")
    assert policy.fast
    assert_matches_plain(policy, uneven_responses(), tolerance=0.1, plain=copy.deepcopy(policy.model).float())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", ["qwen3", "gemma2"])
def test_every_kernel_of_the_device_over_many_blocks(kind, precision, device):
    """With a window, a soft-cap, recomputed layers and several micro-batches."""
    policy = make_policy(make_model(kind, head_dim=16, sliding_window=300).to(device), precision)
    expected = {"cpu": ["cpu_flash_attention"], "cuda": ["compiled_layers", "flex_attention", "fp32_accumulation"]}[
        device
    ]
    assert policy.kernels.names == ["fused_layers"] * (kind == "qwen3") + expected
    exact = copy.deepcopy(policy.model).float()
    tolerance = {"bf16": 0.1, "fp16": 0.015}[precision]
    responses = uneven_responses(lead=530, longest=270)
    layers = checkpointed_layers(policy)
    assert_matches_plain(policy, responses, 1000, tolerance, plain=exact, layers=layers, head_chunks=2)


@pytest.mark.parametrize("is_fastest", [False, True])
def test_large_attention_scores_are_not_rounded_to_bf16(is_fastest, device):
    """Qwen2's key bias adds hundreds to every score, where bf16 steps by more than their differences."""
    torch.manual_seed(0)
    query, key, value = (torch.randn(1, 2, 40, 16, device=device).bfloat16() for _ in range(3))
    query[..., 0], key[..., 0] = 8, 200
    kernels = Kernels(**{"flex_attention" if device == "cuda" else "cpu_flash_attention": is_fastest})
    attend = kernels.tree_attention(build_tree([np.arange(40, dtype=np.int32)]), np.arange(40), torch.device(device))
    with mixing_by(Mixing(attend, recur=None)):
        found, _ = AttentionInterface()[IMPLEMENTATION](None, query, key, value, None)
    expected = torch.nn.functional.scaled_dot_product_attention(
        query.double(), key.double(), value.double(), is_causal=True
    )
    assert relative_error(found.transpose(1, 2), expected) < 0.01


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_check_catches_a_window_that_only_the_mask_applies(dtype):
    model = make_model("qwen2", sliding_window=100).to(dtype)
    assert make_policy(model).fast
    for layer in model.model.layers:
        layer.self_attn.sliding_window = None
    assert "differ" in choose_path(Policy(model), longest_sequence=200)
    assert choose_path(Policy(model), longest_sequence=100) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_check_catches_an_unknown_step_after_the_head(dtype):
    model = make_model().to(dtype)
    model.register_forward_hook(lambda _module, _inputs, output: setattr(output, "logits", output.logits * 1.01))
    assert "differ" in choose_path(Policy(model), 200)


def test_the_model_is_left_as_it_was():
    model = make_model()
    before = model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=5)
    make_policy(model)(pack(as_samples(uneven_responses()), 100)[0])
    assert model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=5).equal(before)


def test_counts_can_be_fixed_with_padding_that_has_no_gradient():
    policy = make_policy(make_model())
    assert_matches_plain(policy, uneven_responses(), head_chunks=5)
    calls = []
    policy.model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    scores = policy(PADDING, head_chunks=5)
    assert (len(calls), len(scores.logprobs)) == (5, 0)
    scores.logprobs.sum().backward()
    assert all(weight.grad is not None and not weight.grad.any() for weight in policy.parameters())


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_memory_is_flat_in_tokens_times_vocabulary():
    vocabulary, generator = 60_000, np.random.default_rng(0)
    policy = make_policy(make_model(vocab_size=vocabulary))
    largest = []
    for count in (12, 48):
        (batch,) = pack([tiny.make_sample([1], random_ids(generator, 92)) for _ in range(count)], 10_000)
        kept = []
        with LargestTensor() as seen:
            with torch.autograd.graph.saved_tensors_hooks(
                lambda t, kept=kept: kept.append(t.numel()) or t, lambda t: t
            ):
                scores = policy(batch)
            scores.logprobs.sum().backward()
        largest.append((seen.size, sum(kept)))
    assert largest[1][0] <= largest[0][0]
    assert largest[1][1] < 1.2 * largest[0][1]


@pytest.mark.parametrize("temperature", [1, 0.3])
def test_scoring_in_place_equals_autograd(temperature, device):
    """Over several blocks of rows, with a certain token and an impossible one."""
    torch.manual_seed(0)
    source, weights = (5 * torch.randn(40, 30_000, device=device)).requires_grad_(), torch.randn(40, device=device)
    targets = torch.cat([source[:20].argmax(-1), source[20:].argmin(-1)])
    expected = torch.distributions.Categorical(logits=source.double() / temperature)
    found = Scoring(targets, temperature)(source.clone())
    gradients = [
        torch.autograd.grad(one @ weights.to(one), source)[0] for one in (found[0], expected.log_prob(targets))
    ]
    assert relative_error(found.logprobs, expected.log_prob(targets)) < 1e-6
    assert relative_error(found.entropy, expected.entropy()) < 1e-5
    assert relative_error(*gradients) < 1e-5


@pytest.mark.parametrize("kind", ["qwen2", "phi"])
def test_gradients_added_in_place_are_the_same(kind):
    """With biases, a tied head and an untied one, recomputed layers, and a pad id, whose embedding has no gradient."""
    policy = make_policy(make_model(kind))
    responses = [*uneven_responses(), make_sequence([5, tiny.PAD, 6], [tiny.PAD, 7])]
    layers = {**checkpointed_layers(policy), **accumulating_layers(policy)}
    assert_matches_plain(policy, responses, budget=25, layers=layers, head_chunks=2)


def test_gradients_added_in_place_in_a_model_wide_enough_for_onednn():
    policy = make_policy(make_model(hidden_size=128, intermediate_size=160))
    assert_matches_plain(policy, uneven_responses(), budget=60, layers=accumulating_layers(policy), head_chunks=40)


@pytest.mark.parametrize("kind", ["qwen2", "phi"])
def test_bf16_gradients_added_in_place_are_those_of_autograd(kind, device, monkeypatch):
    """Over several micro-batches, and in blocks that do not divide a matrix."""
    monkeypatch.setattr("grpo.models.accumulation._BLOCK_ELEMENTS", 7 * 32)
    policy = make_policy(make_model(kind).to(device), "bf16")
    Masters(policy, policy.device)  # makes its gradients fp32
    gradients = []
    for layers in ({}, accumulating_layers(policy)):
        with policy.running(), replaced(layers):
            for batch in pack(as_samples(uneven_responses()), 60):
                policy(batch, head_chunks=2).logprobs.sum().backward()
        gradients.append({name: weight.grad for name, weight in policy.named_parameters()})
        policy.zero_grad()
    expected, found = gradients
    assert policy.model.lm_head in layers
    for name, gradient in found.items():
        assert gradient.dtype == torch.float32
        assert relative_error(gradient, expected[name]) < 2**-7, name  # a step of bf16


@pytest.mark.parametrize("room", [20_000, 10**7])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma2", "gpt2"])
def test_stashed_activations_give_the_same_gradient(kind, room, monkeypatch):
    monkeypatch.setattr("grpo.models.activation_arena._SIZES", range(1, 2**25))
    policy = make_policy(make_model(kind))
    arena, layers = ActivationArena(room, policy), accumulating_layers(policy)
    assert_matches_plain(policy, uneven_responses(), budget=60, keeping=arena.filling, layers=layers, head_chunks=2)
    assert 0 < arena.used < room + 64


def test_a_stash_holds_no_weight_no_tensor_twice_and_nothing_that_is_cheap_to_remake():
    policy = make_policy(make_model(intermediate_size=96))
    (batch,) = pack([tiny.make_sample([5] * 1024, [6])], 2000)
    arena = ActivationArena(10**8, policy)
    with policy.running(), replaced(accumulating_layers(policy)), arena.filling():
        policy(batch)
    # A layer: two norms' inputs, queries, keys and values, attention's result in two layouts, and the MLP's two halves.
    floats = 2 * (2 * 32 + 32 + 16 + 16 + 2 * 32 + 2 * 96) + 32
    assert arena.used == 1024 * floats * 4
