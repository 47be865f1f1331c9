"""Prompts with images: the form that vLLM takes them in, and a real server for a tiny SmolVLM."""

import copy
import io
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
import safetensors.torch
import torch
from peft import get_peft_model
from tokenizers import AddedToken

from grpo.models.adapters import lora_config
from grpo.models.config import LoadingConfig, LoraConfig
from grpo.models.inspection import inspect_model
from grpo.rollout.engines.interface import Request, SamplingParams
from grpo.rollout.engines.vllm.client import GENERATE
from grpo.rollout.engines.vllm.delivery import FileDelivery
from grpo.rollout.engines.vllm.images import with_markers
from grpo.rollout.engines.vllm.server import Server
from grpo.runtime.errors import RunError
from tests import tiny, tiny_vision
from tests.runs import metrics, train
from tests.servers import SHAPE, assert_updates_arrive, generate_all, make_plan, own_server, running

# The pictures of a group of two, another of the same size, and a prompt with two. Each prompt fills a block of cache.
PICTURES = [
    [tiny_vision.picture(0)],
    [tiny_vision.picture(0)],
    [tiny_vision.picture(1)],
    [tiny_vision.picture(2, width=32, height=64), tiny_vision.picture(0)],
]
QUESTION = "What is it? " * 12
SIZE = {"size": {"longest_edge": 96}, "image_mean": [0.3, 0.4, 0.6]}  # not the checkpoint's own
OTHER_SIZE = LoadingConfig(processor_kwargs={"size": {"longest_edge": 32}})


@pytest.mark.parametrize("kind", tiny_vision.KINDS)
def test_undoing_the_expansion_gives_the_ids_of_the_template(kind):
    processor = tiny_vision.our_processor(*tiny_vision.make_vlm(kind))
    text = processor.render(tiny_vision.user_turn("Alike?", images=2), add_generation_prompt=True)
    ids, images = processor.encode(text, PICTURES[3])
    assert with_markers(ids.tolist(), images, processor) == processor.tokenizer.encode(text, add_special_tokens=False)


def test_newlines_that_gemma_joins_to_an_images_frame_are_kept():
    model, wrapped = tiny_vision.make_vlm("gemma3")
    wrapped.tokenizer.add_tokens([AddedToken("\n" * count, normalized=False) for count in (2, 3, 4)])
    processor = tiny_vision.our_processor(model, wrapped)
    text = f"<s>a\n{processor.marker}{processor.marker}\nb"
    ids, images = processor.encode(text, PICTURES[3])
    assert processor.tokenizer.convert_tokens_to_ids("\n" * 4) in ids
    assert with_markers(ids.tolist(), images, processor) == processor.tokenizer.encode(text, add_special_tokens=False)


def make_requests(processor):
    requests = []
    for seed, pictures in enumerate(PICTURES):
        text = processor.render(tiny_vision.user_turn(QUESTION, len(pictures)), add_generation_prompt=True)
        ids, images = processor.encode(text, pictures)
        requests.append(Request(ids, SamplingParams(max_tokens=8), seed, images=images))
    return requests


@torch.no_grad()
def gap(model, processor, requests, results):
    """The largest of the responses' mean distances from plain transformers."""
    gaps = []
    for request, result in zip(requests, results, strict=True):
        pictures = [image.data for image in request.images]
        messages = tiny_vision.user_turn(QUESTION, len(pictures))
        ids = [*request.generated, *result.ids]
        expected = tiny_vision.plain_logprobs(model, processor.wrapped, messages, pictures, ids)
        gaps.append(np.abs(expected[-len(result.ids) :].numpy() - result.logprobs).mean())
    return max(gaps)


@pytest.mark.slow
class TestServer:
    """The class shares one server. The adapter comes first, since it needs the base unchanged."""

    @pytest.fixture(scope="class")
    @classmethod
    def served(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("seeing")
        base = tiny_vision.save_vlm(folder / "base", "smolvlm", **SHAPE)
        source = inspect_model(base, loading=LoadingConfig(processor_kwargs=SIZE))
        adapter = lora_config(LoraConfig(rank=4), source.outline())
        with own_server(source, folder / "log", adapter, temperature=1) as url:
            yield source, adapter, url

    @pytest.fixture
    def model(self, served):
        return tiny_vision.load_vlm(served[0].base)[0]

    @pytest.fixture
    def attach(self, served, tmp_path):
        source, _, url = served

        def attach(model, adapter=None):
            return running(make_plan(source, adapter, temperature=1, vllm={"urls": [url]}), model, tmp_path)

        return attach

    @pytest.fixture
    def processor(self, served):
        return served[0].processor

    def assert_an_update_arrives(self, running_engine, model, processor, change):
        requests = make_requests(processor)
        with running_engine as (loop, engine):
            assert gap(model, processor, requests, loop.run(generate_all(engine, requests))) < 1e-4
            old = copy.deepcopy(model)
            change()
            loop.run(engine.update(1))
            results = loop.run(generate_all(engine, requests))
        assert gap(model, processor, requests, results) < 1e-4
        assert gap(old, processor, requests, results) > 0.1

    def test_an_adapter_on_the_text_model(self, served, attach, model, processor):
        adapter = served[1]
        model = get_peft_model(model, copy.deepcopy(adapter))
        self.assert_an_update_arrives(attach(model, adapter), model, processor, lambda: tiny.shake(model, 0.1))

    def test_new_weights_in_the_tower_alone(self, attach, model, processor):
        tower = model.model.vision_model
        self.assert_an_update_arrives(attach(model), model, processor, lambda: tiny.shake(tower, 0.2))

    def test_an_adapter_on_the_tower_arrives_merged(self, attach, model, processor):
        adapter = lora_config(LoraConfig(rank=4), model, towers=[model.model.vision_model])
        model = get_peft_model(model, copy.deepcopy(adapter))
        self.assert_an_update_arrives(attach(model, adapter), model, processor, lambda: tiny.shake(model, 0.1))

    def test_a_tower_that_is_left_behind_fails_the_probe(self, attach, model, monkeypatch):
        send = FileDelivery.send

        async def without_tower(self, server, label):
            for path in (self._folder / label).iterdir():
                tensors = safetensors.torch.load(path.read_bytes())
                safetensors.torch.save_file({name: tensors[name] for name in tensors if "vision" not in name}, path)
            await send(self, server, label)

        with attach(model) as (loop, engine):
            monkeypatch.setattr(FileDelivery, "send", without_tower)
            tiny.shake(model, 0.1)
            with pytest.raises(RunError, match="log-probs after an image differ"):
                loop.run(engine.update(1))

    def test_an_image_is_sent_once_for_its_group_and_again_if_the_server_drops_it(
        self, attach, model, processor, monkeypatch
    ):
        call = Server._call
        sent = []

        def counted(self, method, route, body=None, **options):
            if route == GENERATE:
                sent.extend(part for part in body.get("content_parts", []) if "url" in part)
            return call(self, method, route, body, **options)

        group = make_requests(processor)[:2]
        with attach(model) as (loop, engine):
            monkeypatch.setattr(Server, "_call", counted)
            starts = loop.run(generate_all(engine, group))
            assert len(sent) == 1
            loop.run(engine.replicas[0].post("/reset_mm_cache"))
            going_on = [replace(group[0], generated=tuple(starts[0].ids[:3].tolist()))]
            rests = loop.run(generate_all(engine, going_on))
            assert len(sent) == 2
            with_placeholder = replace(group[0], generated=(processor.placeholder_id,))  # a model may sample one
            assert loop.run(engine.generate(with_placeholder)).finish_reason == "length"
        assert gap(model, processor, going_on, rests) < 1e-4

    def test_ids_that_are_not_the_servers_stop_the_run(self, served, attach, model):
        (request, *_) = make_requests(inspect_model(served[0].base, loading=OTHER_SIZE).processor)
        with attach(model) as (loop, engine), pytest.raises(RunError, match=r"differ from the learner's .* at token"):
            loop.run(engine.generate(request))

    def test_a_run_trains_on_the_log_probs_that_it_samples(self, served, tmp_path):
        source, _, url = served
        rows = [{"prompt": "What is it?", "image": PIL.Image.open(io.BytesIO(pictures[0]))} for pictures in PICTURES]
        rollout = {"temperature": 1, "max_staleness": 0, "vllm": {"urls": [url]}}
        loading = {"processor_kwargs": SIZE, "train_vision": True}
        train(source.base, tmp_path, rows=rows, max_steps=2, rollout=rollout, loading=loading)
        assert max(row["sampling/probe_gap"] for row in metrics(tmp_path)) < 1e-4
        assert max(row["sampling/logprob_gap"] for row in metrics(tmp_path)) < 1e-4


@pytest.mark.slow
def test_a_run_on_text_alone_starts_a_server_without_the_tower(tmp_path):
    base = tiny_vision.save_vlm(tmp_path / "base", "smolvlm", **SHAPE)
    model = tiny_vision.load_vlm(base)[0]
    assert_updates_arrive(make_plan(inspect_model(base).for_text()), model, tmp_path)
    assert "--language-model-only" in (tmp_path / "logs/vllm-0.log").read_text()
