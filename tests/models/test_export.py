import pytest
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from grpo.models.export import Export
from grpo.models.policy import Policy
from grpo.models.weights import Weights, write_pieces, written_shapes
from tests.tiny import make_model


@pytest.mark.parametrize(("kind", "lora"), [("llama", False), ("qwen2", True), ("gpt2", False), ("mixtral", False)])
def test_the_pieces_are_the_checkpoint_that_transformers_writes(kind, lora, tmp_path):
    """Qwen2's head is tied here, and Mixtral's experts are fused in memory and apart in a checkpoint."""
    make_model(kind).save_pretrained(tmp_path)
    expected, model = load_file(tmp_path / "model.safetensors"), AutoModelForCausalLM.from_pretrained(tmp_path)
    export = Export(Weights(Policy(get_peft_model(model, LoraConfig(target_modules="all-linear")) if lora else model)))
    (ours := tmp_path / "ours").mkdir()
    write_pieces(export.pieces(), ours)
    found = {name: weight for path in ours.iterdir() for name, weight in load_file(path).items()}
    assert found.keys() == expected.keys()
    assert all(weight.equal(expected[name]) for name, weight in found.items())
    assert written_shapes(ours) == {name: weight.shape for name, weight in export.outline().items()}
