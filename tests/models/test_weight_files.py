"""A whole model that is written a layer at a time, against transformers' own `save_pretrained`."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from grpo.models import weight_files
from grpo.models.policy import Policy
from grpo.models.weight_files import write_weight_files
from grpo.models.weights import Weights
from tests import tiny, tiny_vision
from tests.models.experts.mixtures import make_learner, make_mixture

TEXT = ["qwen2", "gpt2", "qwen3_moe", "qwen3_5_moe_text", "mixtral", "gpt_oss", "deepseek_v3", "gemma4_text"]


class Watched(Weights):
    """Notes what is gathered at once."""

    def __init__(self, model):
        super().__init__(Policy(model, "fp32"))
        self.gathered = []

    def gather(self, weights):
        self.gathered.append(list(weights))
        return super().gather(weights)


def stored(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


@pytest.mark.parametrize("kind", [*TEXT, *tiny_vision.KINDS])
def test_the_files_are_those_of_save_pretrained_and_come_a_layer_at_a_time(tmp_path, kind):
    built = make_mixture(kind) if kind in TEXT else tiny_vision.make_vlm(kind)[0]
    built.save_pretrained(tmp_path / "original")
    model = type(built).from_pretrained(tmp_path / "original")  # which notes the conversions to undo
    model.save_pretrained(tmp_path / "plain")
    weights = Watched(model)
    write_weight_files(weights.empty_policy().model, weights, tmp_path / "ours")
    torch.testing.assert_close(stored(tmp_path / "ours"), stored(tmp_path / "plain"), rtol=0, atol=0)
    assert [path.name for path in (tmp_path / "ours").iterdir()] == ["model.safetensors"]
    embeddings = next(name for name, one in model.named_parameters() if one is model.get_input_embeddings().weight)
    assert [embeddings] in weights.gathered
    assert not any("layers.0." in str(names) and "layers.1.self_attn" in str(names) for names in weights.gathered)


def test_shards_load_in_transformers_and_replace_an_earlier_save(tmp_path, monkeypatch):
    learner = make_learner(make_mixture("qwen3_moe"), "bf16")
    learner.model.save_pretrained(tmp_path / "plain")
    folder = tmp_path / "ours"
    for limit, has_shards in [(10**9, False), (5_000, True), (20_000, True), (10**9, False)]:
        monkeypatch.setattr(weight_files, "BYTES_PER_SHARD", limit)
        learner.save_model(folder)
        files = {path.name for path in folder.glob("model*")}
        if has_shards:
            index = json.loads((folder / "model.safetensors.index.json").read_text())
            assert files == {"model.safetensors.index.json", *index["weight_map"].values()}
            assert len(files) > 3
        else:
            assert files == {"model.safetensors"}
        torch.testing.assert_close(stored(folder), stored(tmp_path / "plain"), rtol=0, atol=0)
        loaded = AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(loaded.state_dict(), learner.model.state_dict(), rtol=0, atol=0, check_device=False)
    assert (folder / "config.json").read_text() == (tmp_path / "plain/config.json").read_text()


def test_a_model_can_be_saved_over_the_file_that_it_has_mapped(tmp_path):
    tiny.make_model().save_pretrained(tmp_path)
    expected = {name: tensor.clone() for name, tensor in stored(tmp_path).items()}
    model = tiny.make_model()
    model.load_state_dict(stored(tmp_path), assign=True)
    write_weight_files(model, Watched(model), tmp_path)
    torch.testing.assert_close(stored(tmp_path), expected, rtol=0, atol=0)
