"""Vision-language checkpoints: loading, saving, resuming and exporting them, with images and on text alone."""

import json
import pickle

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoProcessor

from grpo import GRPOConfig, Learner
from grpo.models.checkpoints import StoredPolicy
from grpo.models.config import ExportConfig, LoadingConfig
from grpo.models.export import Export
from grpo.models.inspection import inspect_model
from grpo.models.standalone import export_checkpoint
from grpo.models.vision.loading import VideoSettings, accepting_video_settings
from grpo.models.vision.tower import tower_weights
from grpo.models.weights import Weights, fill
from grpo.records import Sample
from grpo.runtime.errors import UserError
from tests import tiny
from tests.models.test_saving import as_its_card_says
from tests.runs import train
from tests.tiny_vision import load_vlm, picture, plain_logprobs, save_vlm, user_turn

MESSAGES = user_turn("What is it?")
RESPONSE = [5, 6, 7, 8, 9]
TEXT = tiny.make_sample(range(10), RESPONSE)
SETTINGS = {
    "smolvlm": {"do_image_splitting": False, "max_image_size": {"longest_edge": 16}, "image_seq_len": 1},
    "qwen3_vl": {"max_pixels": 1024},
}


def make_learner(model, tokenizer=None, **settings):
    config = GRPOConfig(**{"precision": "fp32", "optim": {"learning_rate": 1e-2}, **settings})
    return Learner(model, config, tokenizer=tokenizer, max_length=200)


def pictured(processor):
    prompt_ids, images = processor.encode(processor.render(MESSAGES, add_generation_prompt=True), [picture(0, 64, 64)])
    ids = np.concatenate([prompt_ids, RESPONSE]).astype(np.int32)
    return Sample(ids, loss_mask=np.arange(len(ids)) >= len(prompt_ids), images=images)


def step(learner, sample):
    learner.forward_backward([sample], lambda logprobs: -logprobs)
    learner.optim_step()
    return learner.logprobs([sample])[0]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "rank", "train_vision"),
    [
        ("smolvlm", 4, False),
        pytest.param("smolvlm", 0, False, marks=pytest.mark.slow),
        pytest.param("qwen3_vl", 4, True, marks=pytest.mark.slow),
        pytest.param("qwen3_vl", 0, True, marks=pytest.mark.slow),
    ],
)
def test_what_is_saved_and_exported_sees_as_it_was_trained_to(tmp_path, kind, rank, train_vision):
    base = save_vlm(tmp_path / "base", kind)
    loading = {"processor_kwargs": SETTINGS[kind], "train_vision": train_vision}
    learner = make_learner(base, lora={"rank": rank}, loading=loading)
    sample = pictured(learner.sharding.policy.vision.processor)
    assert len(sample.ids) < len(pictured(inspect_model(base).processor).ids)
    trained = step(learner, sample)
    learner.save(tmp_path / "checkpoint")
    learner.save_model(tmp_path / "final")
    export_checkpoint(ExportConfig(model=str(tmp_path / "checkpoint"), output_dir=str(tmp_path / "exported")))

    base_weights = load_file(tmp_path / "base/model.safetensors")
    exported_weights = load_file(tmp_path / "exported/model.safetensors")
    assert exported_weights.keys() == base_weights.keys()
    changed = [name for name, weight in base_weights.items() if not weight.equal(exported_weights[name])]
    assert any("vis" in name or "connector" in name for name in changed) == train_vision
    for folder in ("final", "exported"):
        model, processor = load_vlm(tmp_path / folder)
        with torch.no_grad():
            assert_close(plain_logprobs(model, processor, MESSAGES, [sample.images[0].data], RESPONSE), trained)
    for folder in ("checkpoint", "final"):
        stored = StoredPolicy(str(tmp_path / folder))
        assert_close(Weights(stored.load("fp32")).logprobs(pictured(stored.source.processor), 1.0), trained)
    assert StoredPolicy(str(tmp_path / "checkpoint")).source.processor.arguments
    baseline = StoredPolicy(base, processor_kwargs=SETTINGS[kind])
    assert pictured(baseline.source.processor).ids.tolist() == sample.ids.tolist()


def test_a_frozen_tower_has_no_masters_and_goes_to_a_worker_and_a_server(tmp_path):
    learner = make_learner(save_vlm(tmp_path, "gemma3"), precision="bf16")
    weights = learner.sharding
    sample = pictured(weights.policy.vision.processor)
    trained = step(learner, sample)
    assert {(weight.dtype, weight.requires_grad) for weight in tower_weights(learner.model)} == {
        (torch.bfloat16, False)
    }
    assert not any("vision" in name or "projector" in name for name in learner.state_dict()["weights"])
    assert Export(weights).outline().keys() == load_file(tmp_path / "model.safetensors").keys()

    sent = pickle.loads(pickle.dumps(weights.empty_policy()))
    copy = fill(sent, weights.pieces(weights.trained | weights.frozen), torch.device("cpu"))
    assert Weights(copy).logprobs(sample, 1.0).equal(trained)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3", "qwen3_5"])
def test_a_multimodal_checkpoint_trains_on_text_alone(tmp_path, kind, monkeypatch, capfd):
    monkeypatch.setattr("transformers.AutoProcessor.from_pretrained", _with_video_settings())
    base = save_vlm(tmp_path / "base", kind)
    trainer = train(base, tmp_path / "run", lora={"rank": 4})
    assert "plain path" not in "".join(capfd.readouterr())
    with torch.no_grad():
        trained = tiny.plain_logprobs(trainer.model, range(10), RESPONSE)
        assert_close(tiny.plain_logprobs(as_its_card_says(tmp_path / "run/final"), range(10), RESPONSE), trained)
    for stored in ("run", "run/final"):
        assert_close(Weights(StoredPolicy(str(tmp_path / stored)).load("fp32")).logprobs(TEXT, 1.0), trained)


def _with_video_settings():
    """`AutoProcessor.from_pretrained`, made to load a video model's processor without torchvision too."""
    load = AutoProcessor.from_pretrained

    def from_pretrained(name, **options):
        with accepting_video_settings():
            return load(name, **{"video_processor": VideoSettings({}), **options})

    return from_pretrained


@pytest.mark.slow
def test_qwen3_5_is_whole_only_for_images(tmp_path):
    """An adapter of its text model loads with PEFT's auto class, which builds only that."""
    base = save_vlm(tmp_path / "base", "qwen3_5")
    on_text = make_learner(base, lora={"rank": 4})
    assert type(on_text.model.get_base_model()) is type(AutoModelForCausalLM.from_pretrained(base))
    with pytest.raises(UserError, match="only its text model is loaded"):
        on_text.logprobs([pictured(inspect_model(base).processor)])
    trained = step(on_text, TEXT)
    on_text.save_model(tmp_path / "text")
    with torch.no_grad():
        reloaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "text")
        assert_close(tiny.plain_logprobs(reloaded, range(10), RESPONSE), trained)
    assert_close(make_learner(tmp_path / "text").logprobs([TEXT])[0], trained)

    seeing = make_learner(base, load_vlm(base)[1], lora={"rank": 4})
    sample = pictured(inspect_model(base).processor)
    trained = step(seeing, sample)
    seeing.save_model(tmp_path / "images")
    assert_close(make_learner(tmp_path / "images").logprobs([sample])[0], trained)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 4])
def test_a_checkpoint_whose_tower_was_trainable_but_idle_resumes(tmp_path, rank):
    base = save_vlm(tmp_path / "base", "gemma3")
    first = make_learner(base, lora={"rank": rank}, loading={"train_vision": True})
    first.keep_reference()
    step(first, TEXT)
    first.save(tmp_path / "idle")
    second = make_learner(base, lora={"rank": rank})
    second.keep_reference()
    second.load(tmp_path / "idle")
    assert_close(step(second, TEXT), step(first, TEXT))

    step(first, pictured(inspect_model(base).processor))
    first.save(tmp_path / "trained")
    with pytest.raises(UserError, match="holds other weights"):
        second.load(tmp_path / "trained")


def test_settings_that_give_the_model_too_many_placeholders_are_refused_before_training(tmp_path):
    (tmp_path / "0.png").write_bytes(picture())
    rows = [{"prompt": "What is it?", "image": str(tmp_path / "0.png")}] * 2
    loading = {"processor_kwargs": {"image_seq_len": 5}}
    with pytest.raises(UserError, match=r"does not take what its processor gives; check loading\.processor_kwargs"):
        train(save_vlm(tmp_path / "base"), tmp_path / "run", rows=rows, loading=loading)


def test_a_model_without_its_processor_is_a_text_model(tmp_path):
    base = save_vlm(tmp_path / "base", "llava")
    (tmp_path / "base/processor_config.json").unlink()
    source = inspect_model(base)
    assert source.processor is None
    assert "no processor_config.json" in source.why_blind
    train(base, tmp_path / "run", max_steps=1, lora={"rank": 4})
    assert type(as_its_card_says(tmp_path / "run/final").get_base_model()).__name__ == "LlavaForConditionalGeneration"


@pytest.mark.parametrize("left_out", ["embed_tokens", "connector"])
def test_weights_that_would_be_random_are_refused(tmp_path, left_out):
    base = save_vlm(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    kept = {name: weight.clone() for name, weight in weights.items() if left_out not in name}
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=f"no weights for .*{left_out}"):
        make_learner(base)


def test_a_template_that_only_the_processor_has_is_the_tokenizers(tmp_path):
    base = save_vlm(tmp_path, "llava")
    template = (tmp_path / "chat_template.jinja").read_text()
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert inspect_model(base).tokenizer.chat_template == template


def test_settings_that_do_not_fit_the_model_are_refused(tmp_path, tiny_model):
    base = save_vlm(tmp_path)
    with pytest.raises(UserError, match=r"saves no setting 'max_pixel'.*do_image_splitting"):
        inspect_model(base, loading=LoadingConfig(processor_kwargs={"max_pixel": 1}))
    with pytest.raises(UserError, match="does not take"):
        inspect_model(base, loading=LoadingConfig(processor_kwargs={"do_image_splitting": "no"}))
    with pytest.raises(UserError, match="train_vision is for a model that sees"):
        inspect_model(tiny_model, loading=LoadingConfig(train_vision=True))
    with pytest.raises(UserError, match="no images to train the vision tower on"):
        inspect_model(base, loading=LoadingConfig(train_vision=True)).for_text()
