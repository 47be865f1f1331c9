"""The local engine on the plain path, against the model's own forward pass over one unpadded sequence."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from grpo.models.packing import MicroBatch
from grpo.models.policy import Policy
from grpo.models.precision import cast_model
from grpo.models.vision import open_vision
from grpo.records import Sample
from grpo.rollout.engines.interface import Request, SamplingParams
from grpo.rollout.engines.local.decoding import Decoding
from grpo.rollout.engines.local.plain_batch import Batching
from grpo.runtime.errors import UserError
from tests import tiny_vision
from tests.models.test_plain import LogitsMeter
from tests.rollout.engines.test_local_engine import TOKENIZER, UNEVEN, count_tokens, largest_gap
from tests.tiny import VOCABULARY, make_model, random_ids

PADDED = Batching(is_padded=True)
UNPADDED = Batching()


def uneven_requests(lengths=(1, 30, 7, 18, 18, 41), sampling=UNEVEN):
    generator = np.random.default_rng(0)
    return [Request(random_ids(generator, length), sampling, seed) for seed, length in enumerate(lengths)]


def decode(policy, requests, batching=None):
    """The results, and the `Decoding` that gave them."""
    decoding = Decoding(policy, TOKENIZER)
    decoding.batching = batching
    finished = decoding.advance(dict(enumerate(requests)), version=0)
    while decoding:
        finished |= decoding.advance({}, version=0)
    return [finished[number] for number in range(len(requests))], decoding


def without_padding_mask(model):
    """As a model whose recurrent layers read the padding."""

    def unmask(_, arguments, options):
        return arguments, options | {"attention_mask": None}

    model.base_model.register_forward_pre_hook(unmask, with_kwargs=True)
    return model


MODELS = {
    "bloom": (lambda: make_model("bloom"), PADDED),
    "reads its padding": (lambda: without_padding_mask(make_model("mamba")), UNPADDED),
    "rwkv": (lambda: make_model("rwkv"), Batching(is_alone=True)),  # its cached step mixes the rows
    "roberta": (
        lambda: make_model("roberta", is_decoder=True),
        Batching(is_cached=False),
    ),  # counts from its padding id
}


@pytest.mark.parametrize("name", MODELS)
def test_each_model_gets_the_fastest_batching_that_is_exact(name, capsys):
    make, batching = MODELS[name]
    model = make()
    requests = uneven_requests()
    results, decoding = decode(Policy(model), requests)
    assert decoding.batching == batching
    assert largest_gap(model, requests, results) < 1e-4
    assert ("In a faster way" in capsys.readouterr().out) == (batching != PADDED)


@pytest.mark.parametrize("name", ["bloom", "reads its padding", "rwkv"])
def test_rounding_changes_no_choice(name):
    make, batching = MODELS[name]
    model = make()
    cast_model(model, torch.bfloat16)
    assert decode(Policy(model, "bf16"), uneven_requests([5]))[1].batching == batching


@pytest.mark.parametrize(("batching", "passes"), [(PADDED, 20), (UNPADDED, 20 + 40)])
def test_prompts_of_any_length_share_their_passes(batching, passes):
    policy = Policy(make_model("gpt_neo"))
    requests = uneven_requests(sampling=SamplingParams(20))
    embedded = count_tokens(policy)
    results, decoding = decode(policy, requests, batching)
    assert len(embedded) == passes
    assert decoding.tokens_computed == sum(len(request.prompt_ids) + 19 for request in requests)
    assert largest_gap(policy.model, requests, results) < 1e-4


def test_layers_that_cut_a_long_context_into_blocks_get_no_padding():
    experts = {"num_local_experts": 2, "intermediate_size_mlp": 48}
    model = make_model("llama4_text", attention_chunk_size=64, floor_scale=64, no_rope_layers=[1, 0], **experts)
    assert decode(Policy(model), uneven_requests([5]))[1].batching == UNPADDED


def test_no_row_runs_past_the_last_position():
    """As turns of episodes do, a long prompt has few tokens left and a short one many."""
    model = make_model("gpt_neo", max_position_embeddings=32)
    long, short = uneven_requests([30, 2], SamplingParams(2))
    requests = [long, replace(short, sampling=SamplingParams(30))]
    results, decoding = decode(Policy(model), requests)
    assert decoding.batching == PADDED
    assert [len(result.ids) for result in results] == [2, 30]
    assert largest_gap(model, requests, results) < 1e-4


@pytest.mark.parametrize("batching", [PADDED, Batching(is_cached=False)])
def test_prefill_makes_logits_for_the_last_token_alone(batching):
    policy = Policy(make_model("bloom"))
    policy.model._supports_logits_to_keep = lambda: False
    with LogitsMeter() as meter:
        decode(policy, uneven_requests([200], SamplingParams(1)), batching)
    assert meter.peak < 50 * VOCABULARY * 4


def test_a_model_that_reads_later_tokens_is_refused():
    with pytest.raises(UserError, match="must be causal"):
        decode(Policy(make_model("bert", is_decoder=False)), uneven_requests([5]))


@pytest.mark.parametrize(
    ("kind", "batching"),
    [
        ("smolvlm", None),
        ("qwen3_vl", None),
        ("qwen3_vl", UNPADDED),
        ("gemma3", Batching(is_cached=False)),
        ("gemma4", None),
    ],
)
def test_images_in_a_batch_and_placeholders_that_are_sampled(kind, batching):
    model, wrapped = tiny_vision.make_vlm(kind)
    processor = tiny_vision.our_processor(model, wrapped)
    policy = Policy(model, vision=open_vision(model, processor))
    wide = tiny_vision.picture(seed=0)
    tall = tiny_vision.picture(seed=1, width=32, height=64)
    prompts = [("Why?", [wide]), ("What is that?", [tall]), ("Alike?", [wide, tall]), ("Hello.", [])]
    requests = []
    for seed, (text, pictures) in enumerate(prompts):
        rendered = processor.render(tiny_vision.user_turn(text, len(pictures)), add_generation_prompt=True)
        ids, images = processor.encode(rendered, pictures)
        requests.append(Request(ids, SamplingParams(6), seed, images=images))

    results, decoding = decode(policy, requests, batching)
    assert decoding.batching == (batching or PADDED)
    for (text, pictures), result in zip(prompts, results, strict=True):
        messages = tiny_vision.user_turn(text, len(pictures))
        expected = tiny_vision.plain_logprobs(model, wrapped, messages, pictures, result.ids)
        assert result.logprobs == pytest.approx(expected.tolist(), abs=1e-4)

    favour = torch.zeros(tiny_vision.VOCABULARY)
    favour[processor.placeholder_id] = 7
    model.get_output_embeddings().register_forward_hook(lambda _, __, logits: logits + favour)
    results, _ = decode(policy, requests, decoding.batching)
    assert processor.placeholder_id in np.concatenate([result.ids[:-1] for result in results[:3]])
    for request, result in zip(requests, results, strict=True):
        ids = np.concatenate([request.prompt_ids, result.ids])
        sample = Sample(ids, np.arange(len(ids)) >= len(request.prompt_ids), images=request.images)
        learned = policy(MicroBatch([0], [sample]), head_chunks=2).logprobs
        assert result.logprobs == pytest.approx(learned.tolist(), abs=1e-4)
