"""Images on the fast path, against the model's own processor and forward pass, one unpadded response at a time."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from grpo.models.config import LoadingConfig, LoraConfig
from grpo.models.inspection import inspect_model
from grpo.models.loading import load_model, new_adapter
from grpo.models.packing import pack
from grpo.models.parity import choose_path
from grpo.models.policy import Policy
from grpo.models.precision import cast_model
from grpo.models.vision.cache import TensorCache
from grpo.models.vision.tower import tower_weights
from grpo.records import Sample
from grpo.rollout.engines.interface import Request, SamplingParams
from grpo.rollout.engines.local.decoding import Decoding
from grpo.rollout.engines.local.engine import LocalEngine
from grpo.runtime.errors import UserError
from grpo.runtime.event_loop import BackgroundLoop
from tests.rollout.engines.test_local_engine import generate_all
from tests.tiny import relative_error, shake, take_gradient
from tests.tiny_vision import KINDS, make_vlm, our_processor, picture, plain_inputs, plain_logprobs, user_turn

MAIN = ("smolvlm", "qwen3_vl", "gemma3")
OTHERS = [kind for kind in KINDS if kind not in MAIN]
WIDE = picture(0)
OTHER_WIDE = picture(1)
TALL = picture(2, width=32, height=64)
# Two prompts that differ only in the picture, one with several, one that repeats a picture, and one with none.
PROMPTS = [
    (user_turn("What is it?"), [WIDE]),
    (user_turn("What is it?"), [OTHER_WIDE]),
    (user_turn("Alike?", images=2), [WIDE, TALL]),
    (user_turn("Alike?", images=2), [TALL, TALL]),
    (user_turn("What is it?", images=0), []),
]
RESPONSES = ([5, 6, 7, 8, 9], [5, 6, 20, 21])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@dataclass
class Loaded:
    policy: Policy
    ours: object  # a `Processor`
    theirs: object  # transformers'

    def encode(self, messages, pictures):
        return self.ours.encode(self.ours.render(messages, add_generation_prompt=True), pictures)

    def sample(self, messages, pictures, response):
        prompt_ids, images = self.encode(messages, pictures)
        ids = np.concatenate([prompt_ids, response]).astype(np.int32)
        return Sample(ids, loss_mask=np.arange(len(ids)) >= len(prompt_ids), images=images)

    def samples(self):
        return [self.sample(*prompt, response) for prompt in PROMPTS for response in RESPONSES]

    def logprobs(self, samples, budget=2**20):
        found = {}
        for batch in pack(samples, budget):
            sizes = [int(sample.loss_mask.sum()) for sample in batch.samples]
            found |= dict(zip(batch.samples, self.policy(batch).logprobs.split(sizes), strict=True))
        return torch.cat([found[sample] for sample in samples])

    def plain(self, model=None):
        model = model or self.policy.model
        return torch.cat([plain_logprobs(model, self.theirs, *one, ids) for one in PROMPTS for ids in RESPONSES])

    def generate(self, prompts, group_size):
        sampling = SamplingParams(max_tokens=6, stop_token_ids=frozenset(range(256, 288)))  # at any placeholder
        encoded = [self.encode(*prompt) for prompt in prompts for _ in range(group_size)]
        requests = [Request(ids, sampling, seed, images=images) for seed, (ids, images) in enumerate(encoded)]
        with BackgroundLoop() as loop:
            engine = LocalEngine(Decoding(self.policy, self.ours.tokenizer, None), loop)
            return loop.run(generate_all(engine, requests))

    def count_tower_passes(self):
        passes = []
        self.policy.language_model.get_encoder("image").register_forward_hook(lambda *_: passes.append(1))
        return passes


def load(kind, rank=0, train_vision=False, precision="fp32", **text_config):
    model, processor = make_vlm(kind, **text_config)
    source = inspect_model(model, processor, LoadingConfig(train_vision=train_vision))
    model = load_model(source, new_adapter(source, LoraConfig(rank=rank), None), precision)
    if rank:
        shake(model, 0.1)  # a new adapter does nothing
    if precision == "bf16":
        cast_model(model, torch.bfloat16)
    policy = Policy(model, precision, source.open_vision(model))
    assert choose_path(policy, longest_sequence=400) is None
    return Loaded(policy, source.processor, processor)


def assert_same_scores_and_gradients(loaded):
    model = loaded.policy.model
    expected = loaded.plain()
    slopes = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))
    (expected @ slopes).backward()
    gradients = {weight: weight.grad for weight in tower_weights(model) if weight.grad is not None}
    expected_gradient = take_gradient(model)

    found = loaded.logprobs(loaded.samples())
    with loaded.policy.running():
        (found @ slopes).backward()
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    if gradients:  # which the text model's could hide
        in_tower = torch.cat([weight.grad.flatten() for weight in gradients])
        assert relative_error(in_tower, torch.cat([one.flatten() for one in gradients.values()])) < 1e-3
    assert relative_error(take_gradient(model), expected_gradient) < 1e-3
    first, second = found.detach().view(len(PROMPTS), -1)[:2]
    assert (first - second).abs().max() > 0.01, "the picture must matter"
    return gradients


@pytest.mark.parametrize("kind", MAIN)
@pytest.mark.parametrize(("rank", "train_vision"), [(0, True), slow(0, False), slow(4, False), slow(4, True)])
def test_logprobs_and_gradients_are_those_of_transformers(kind, rank, train_vision):
    tower_gradients = assert_same_scores_and_gradients(load(kind, rank, train_vision))
    assert bool(tower_gradients) == train_vision


@pytest.mark.slow
@pytest.mark.parametrize("kind", OTHERS)
def test_other_families_too(kind):
    assert_same_scores_and_gradients(load(kind, train_vision=True))


@pytest.mark.slow
def test_gemma_4_that_is_bidirectional_in_its_sliding_layers():
    assert_same_scores_and_gradients(load("gemma4", use_bidirectional_attention="vision"))


@pytest.mark.parametrize("kind", ["smolvlm", *map(slow, KINDS[1:])])
def test_bf16_is_on_the_fast_path_and_as_near_to_fp32_as_transformers_is(kind):
    loaded = load(kind, precision="bf16")
    with torch.no_grad():
        exact = loaded.plain(copy.deepcopy(loaded.policy.model).float())
        their_error = (loaded.plain() - exact).abs().mean()
        our_error = (loaded.logprobs(loaded.samples()) - exact).abs().mean()
    assert our_error < 2 * their_error


@pytest.mark.parametrize("kind", ["qwen3_vl", slow("smolvlm"), slow("gemma3")])
@torch.no_grad()
def test_a_sampled_placeholder_is_an_ordinary_token(kind):
    """Transformers would take it for part of an image, so it is given another token with the same embedding."""
    loaded = load(kind)
    model = loaded.policy.model
    placeholder = loaded.ours.placeholder_id
    twin = 99
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight[twin] = layer.weight[placeholder]
    messages = user_turn("7")
    found = loaded.logprobs([loaded.sample(messages, [WIDE], [5, placeholder, placeholder, 6, 7])])
    expected = plain_logprobs(model, loaded.theirs, messages, [WIDE], [5, twin, twin, 6, 7])
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", ["qwen3_vl", *(slow(kind) for kind in KINDS if kind != "qwen3_vl")])
def test_the_local_engine_samples_with_the_logprobs_of_transformers(kind):
    loaded = load(kind)
    for number, result in enumerate(loaded.generate(PROMPTS, group_size=2)):
        ids = [token for token in result.ids if token < 256]  # less the stop token, which may be a placeholder
        if ids:
            with torch.no_grad():
                expected = plain_logprobs(loaded.policy.model, loaded.theirs, *PROMPTS[number // 2], ids)
            np.testing.assert_allclose(result.logprobs[: len(ids)], expected, atol=2e-4)


def test_a_frozen_tower_encodes_an_image_once_for_the_sampler_and_every_pass():
    loaded = load("smolvlm")
    loaded.generate(PROMPTS[-1:], group_size=1)  # the engine checks itself
    passes = loaded.count_tower_passes()
    loaded.generate(PROMPTS, group_size=4)
    with torch.no_grad():
        loaded.logprobs(loaded.samples())
    loaded.logprobs(loaded.samples(), budget=1).sum().backward()
    assert len(passes) == len({WIDE, OTHER_WIDE, TALL})


def test_a_trained_tower_encodes_an_image_once_in_a_pass_from_the_same_pixels(monkeypatch):
    loaded = load("smolvlm", train_vision=True)
    passes = loaded.count_tower_passes()
    before = loaded.logprobs(loaded.samples())
    assert len(passes) == len({WIDE, OTHER_WIDE, TALL})
    shake(loaded.policy.language_model.get_encoder("image"), 0.2)
    monkeypatch.setattr(loaded.ours, "pixels", lambda _: pytest.fail("the pixels were made again"))
    assert (loaded.logprobs(loaded.samples()) - before).abs().max() > 0.01


@pytest.mark.parametrize("kind", KINDS)
def test_ids_are_the_processors_own_for_any_size(kind):
    model, theirs = make_vlm(kind)
    ours = our_processor(model, theirs)
    messages = user_turn("\nTwo?", images=2)
    for sizes in ([(17, 90), (200, 31)], [(64, 64), (33, 32)]):
        pictures = [picture(0, *size) for size in sizes]
        ids, images = ours.encode(ours.render(messages, add_generation_prompt=True), pictures)
        assert ids.tolist() == plain_inputs(theirs, messages, pictures)["input_ids"][0].tolist()
        for image in images:
            alone = plain_inputs(theirs, user_turn(""), [image.data])["input_ids"]
            assert len(image.places) == (alone == ours.placeholder_id).sum()
            assert set(ids[image.places]) == {ours.placeholder_id}


def test_the_processor_runs_once_for_a_size(monkeypatch):
    ours = our_processor(*make_vlm("qwen3_vl"))
    text = ours.render(user_turn("?"))
    ours.encode(text, [WIDE])
    monkeypatch.setattr(type(ours.wrapped), "__call__", lambda *_, **__: pytest.fail("it ran again"))
    assert ours.encode(text, [OTHER_WIDE])[1][0].data == OTHER_WIDE


def test_a_prompt_that_does_not_fit_its_images_is_refused():
    gemma = our_processor(*make_vlm("gemma3"))
    with pytest.raises(UserError, match="has 1 images, and '<start_of_image>', which marks one, 2 times"):
        gemma.encode(gemma.render(user_turn("<start_of_image>")), [WIDE])
    with pytest.raises(UserError, match="has 17 '<image_soft_token>' tokens, and its images account for 16"):
        gemma.encode(gemma.render(user_turn("<image_soft_token>")), [WIDE])
    qwen = our_processor(*make_vlm("qwen3_vl"))
    with pytest.raises(UserError, match="cannot take an image of 900 x 2 pixels"):
        qwen.encode(qwen.marker, [picture(width=900, height=2)])


def test_a_template_that_reads_only_parts_keeps_a_string():
    ours = our_processor(*make_vlm("llava"))
    ours.tokenizer.chat_template = "{% for part in messages[0].content %}{{ part.text }}{% endfor %}"
    assert ours.render([{"role": "user", "content": "Hello"}]) == "Hello"


def test_the_cache_drops_what_was_used_longest_ago():
    cache = TensorCache(max_bytes=8)
    cache.add("a", {"value": torch.zeros(1)})
    cache.add("b", {"value": torch.zeros(1)})
    cache.get("a")
    cache.add("c", {"value": torch.zeros(1)})
    assert [key for key in "abc" if cache.get(key)] == ["a", "c"]
    assert copy.deepcopy(cache).get("a") is None
