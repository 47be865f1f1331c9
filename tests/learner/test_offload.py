"""A learner that moves to the host and back. On a CPU the host is a second block of the same memory."""

import gc

import pytest
import torch

from grpo import GRPOConfig, Learner
from grpo.models.dequantized import DequantizedWeights
from grpo.models.offload import Room
from grpo.runtime.config import merge
from tests import tiny
from tests.runs import DEVICE

SAMPLES = [tiny.make_sample([5, 6, 7], range(first, first + 9)) for first in (10, 40)]
LORA = {"lora": {"rank": 4}}
KINDS = {
    "bf16": {},
    "fp32": {"precision": "fp32"},
    "lora": LORA,
    "nf4 and 8-bit Adam": LORA | {"loading": {"quantization": "nf4"}, "optim": {"optimizer": "adamw_8bit"}},
    "int8": LORA | {"loading": {"quantization": "int8"}},
    "8-bit Adam": {"optim": {"optimizer": "adamw_8bit"}},
}
pytestmark = pytest.mark.parametrize("device", [DEVICE])  # a learner takes the GPU if there is one


def make_learner(model, **settings):
    config = GRPOConfig(**merge({"precision": "bf16", "optim": {"learning_rate": 1e-2}}, settings))
    learner = Learner(model, config, tokenizer=tiny.make_tokenizer(), max_length=64)
    learner.keep_reference()
    return learner


def backward(learner):
    learner.forward_backward(SAMPLES, lambda logprobs: -logprobs)


def values(learner):
    optimizer = learner.sharding.optimizer
    masters = [master for group in optimizer.param_groups for master in group["params"]]
    moments = [torch.as_tensor(value) for master in masters for _, value in sorted(optimizer.state[master].items())]
    tensors = [*learner.model.parameters(), *masters, *moments]
    return [tensor.data.to("cpu", copy=True) for tensor in tensors]


def are_equal(some, others):
    return all(one.equal(other) for one, other in zip(some, others, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_training_with_moves_equals_training_without(movable_model, device, kind):
    if "8" in kind:
        pytest.importorskip("bitsandbytes")
    outcomes = []
    for move in ("nothing", "layers"):
        learner = make_learner(movable_model, **KINDS[kind])
        tenant = learner.engine.policy.tenant
        storage = learner.sharding.policy.text_model.layers[1].mlp.up_proj.weight.untyped_storage()
        seen = []
        for _ in range(3):
            backward(learner)  # a script may sample with a gradient pending
            tenant.make_room(Room(move))
            assert (storage.nbytes() == 0) == (move == "layers")
            seen.append(learner.sharding.logprobs(SAMPLES[0], temperature=1))  # as the probe does
            delivered = DequantizedWeights(learner.sharding).gather(dict(learner.model.named_parameters()))
            assert {weight.device.type for weight in delivered.values()} == {device}
            seen.append(torch.cat([weight.flatten().float().cpu() for weight in delivered.values()]))
            assert (storage.nbytes() == 0) == (move == "layers")
            tenant.come_back()
            backward(learner)
            learner.optim_step()
            seen += learner.logprobs(SAMPLES, reference=True)
        assert not seen[0].equal(seen[4])
        assert learner.model.get_input_embeddings().weight is learner.model.get_output_embeddings().weight
        outcomes.append([*seen, *values(learner)])
        tenant.close()
    assert are_equal(*outcomes)


@pytest.mark.parametrize("move", ["state", "layers"])
def test_a_learner_that_is_away_can_be_read_edited_and_saved(movable_model, tmp_path, device, move):
    """So a run that is stopped while a server has the GPU is saved without it."""
    learner = make_learner(movable_model)
    backward(learner)
    learner.optim_step()
    sharding = learner.sharding
    at_home = values(learner)
    weights = [weight.detach().clone() for weight in sharding.trained.values()]
    learner.engine.policy.tenant.make_room(Room(move))
    assert are_equal(sharding.gather(sharding.trained).values(), weights)  # which would fail across devices
    learner.save(tmp_path / "away")
    edited = sharding.policy.text_model.layers[0].mlp.up_proj.weight
    edited.data[0, 0] = 3
    learner.save(tmp_path / "edited")
    learner.engine.policy.tenant.come_back()
    assert (edited[0, 0].item(), edited.device.type) == (3, device)

    learner.load(tmp_path / "away")
    assert are_equal(values(learner), at_home)
    learner.load(tmp_path / "edited")
    assert edited[0, 0].item() == 3


@pytest.fixture
def large_model(device):
    """Its tensors are large enough for torch to give them blocks of the kind that a real model's get."""
    if device != "cuda":
        pytest.skip("needs a CUDA GPU")
    return tiny.make_model(vocab_size=8192, hidden_size=1024, intermediate_size=8192, num_hidden_layers=8)


def reserved():
    """What the driver has given this process. Its own count of what is free changes with other processes."""
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def test_the_gpus_memory_is_freed(large_model, monkeypatch):
    learner = make_learner(large_model)
    backward(learner)
    learner.optim_step()
    in_layers = sum(weight.numel() for weight in large_model.model.layers.parameters())
    state = (4 + 8 + 2) * large_model.num_parameters()  # masters, moments and the reference
    tenant = learner.engine.policy.tenant
    total = reserved() + 2**30
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (total - torch.cuda.memory_reserved(), total))
    for room, expected in (
        (Room("nothing"), 0),
        (Room("state"), state),
        (Room("nothing", free_bytes=2**30 + state // 2), state),  # more than was planned, since too little is free
        (Room("layers"), state + 2 * in_layers),
    ):
        before = reserved()
        allocated = torch.cuda.memory_allocated()
        tenant.make_room(room)
        assert allocated - torch.cuda.memory_allocated() == pytest.approx(expected, rel=0.05, abs=2**20), room
        assert before - torch.cuda.memory_reserved() >= 0.9 * expected, room
        assert all(tensor.is_pinned() for tensor in learner.sharding.training_state() if expected)
        tenant.come_back()
    assert all(tensor.is_cuda for tensor in (*large_model.parameters(), *learner.sharding.training_state()))
    tenant.close()


def test_memory_that_the_driver_does_not_pin_is_used_as_it_is(large_model, monkeypatch):
    learner = make_learner(large_model)
    before = values(learner)
    register = torch.cuda.cudart().cudaHostRegister
    monkeypatch.setattr(torch.cuda.cudart(), "cudaHostRegister", lambda address, *_: register(address, 0, 0xFFFF))
    tenant = learner.engine.policy.tenant
    tenant.make_room(Room("layers"))
    assert {(weight.is_cpu, weight.is_pinned()) for weight in large_model.model.layers.parameters()} == {(True, False)}
    tenant.close()
    assert are_equal(values(learner), before)
    backward(learner)


def test_a_quantised_model_that_was_loaded_into_one_block_is_freed(large_model, tmp_path):
    pytest.importorskip("bitsandbytes")
    large_model.save_pretrained(tmp_path)
    packed = sum(weight.numel() for weight in large_model.model.layers.parameters()) // 2
    learner = make_learner(str(tmp_path), **KINDS["nf4 and 8-bit Adam"])
    tenant = learner.engine.policy.tenant
    for _ in range(2):
        backward(learner)
        learner.optim_step()
        before = reserved()
        tenant.make_room(Room("layers"))
        assert before - torch.cuda.memory_reserved() >= 0.75 * packed
        tenant.come_back()
    tenant.close()
