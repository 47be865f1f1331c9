"""The sizes that are read on `meta`, and a pass over layers that have moved, for each family of models."""

import pytest

from grpo.models.config import LoraConfig
from grpo.models.inspection import inspect_model
from grpo.models.loading import load_model, new_adapter
from grpo.models.offload import Offload, Room
from grpo.models.policy import Policy
from grpo.models.sizes import read_sizes
from grpo.models.weights import Weights
from tests import tiny, tiny_vision

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("kind", [*tiny.FAST, *tiny.RECENT, *tiny.SPARSE, *tiny.PLAIN, "with a tower"])
def test_the_loaded_model_has_those_sizes_and_its_layers_can_move(kind, rank):
    if kind == "with a tower":
        source = inspect_model(*tiny_vision.make_vlm("gemma3"))
    else:
        source = inspect_model(tiny.make_model(kind), tiny.make_tokenizer())
    adapter = new_adapter(source, LoraConfig(rank=rank), peft_config=None)
    sizes = read_sizes(source, adapter, "fp32")
    policy = Policy(load_model(source, adapter, "fp32"))
    policy.fast = kind not in tiny.PLAIN
    weights = Weights(policy)
    assert sizes.policy_bytes == sum(weight.nbytes for weight in policy.parameters())
    assert sizes.trained == sum(weight.numel() for weight in weights.trained.values())

    sample = tiny.make_sample([5, 6, 7], range(10, 20))
    expected = weights.logprobs(sample, temperature=1)
    offload = Offload(policy)
    offload.make_room(Room("layers"))
    assert offload.moved_bytes == sum(sizes.layer_bytes) > 0
    assert weights.logprobs(sample, temperature=1).equal(expected)
