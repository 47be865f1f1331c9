"""The plain path's scores, against the model's own forward pass over all logits at once."""

import weakref

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from grpo.models.packing import PADDING, MicroBatch
from grpo.models.policy import Policy
from tests import tiny
from tests.models.test_policy import assert_matches_plain, uneven_responses
from tests.tiny import VOCABULARY, make_model, make_sample, random_ids

AROUND_THE_HEAD = {
    "gemma2": {},  # a cap
    "granite": {},  # a scale
    "mamba": {},  # a cast, and a backbone of another name
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16},  # calls the decoder inside its backbone
    "bert": {"is_decoder": True},  # layers between the backbone and the head
}


class LogitsMeter(TorchDispatchMode):
    """Finds the most bytes that tensors as wide as the vocabulary hold at once."""

    def __init__(self):
        super().__init__()
        self.peak = 0
        self._storages = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.shape[-1:] == (VOCABULARY,):
                self._storages.add(tensor.untyped_storage())
                self.peak = max(self.peak, sum(storage.nbytes() for storage in self._storages))
        return result


@pytest.mark.parametrize("kind", AROUND_THE_HEAD)
def test_chunks_of_logits_keep_what_the_model_does_around_its_head(kind):
    policy = Policy(make_model(kind, **AROUND_THE_HEAD[kind]))
    passes = []
    policy.model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    policy(PADDING, head_chunks=3).logprobs.sum().backward()
    assert len(passes) == 1
    assert not tiny.take_gradient(policy).any()
    assert_matches_plain(policy, uneven_responses()[-4:], head_chunks=3)


def test_chunks_of_logits_with_an_adapter_on_the_head():
    adapter = LoraConfig(r=4, target_modules=["q_proj", "lm_head"], task_type="CAUSAL_LM")
    policy = Policy(tiny.shake(get_peft_model(make_model("cohere", tie_word_embeddings=False), adapter), 0.2))
    assert_matches_plain(policy, uneven_responses()[-4:], head_chunks=3)


def test_a_model_that_does_not_name_its_head():
    model = make_model("gemma2")
    model.get_output_embeddings = lambda: None
    assert_matches_plain(Policy(model), uneven_responses()[-4:], head_chunks=3)


def test_memory_for_logits_does_not_grow_with_the_response(monkeypatch):
    chunk_bytes = 64 * VOCABULARY * 4
    monkeypatch.setattr(Policy, "head_chunk_bytes", chunk_bytes)
    policy = Policy(make_model("gemma2"))

    def peak(length):
        ids = random_ids(np.random.default_rng(0), length)
        with LogitsMeter() as meter:
            policy(MicroBatch([0], [make_sample(ids, ids)])).logprobs.sum().backward()
        return meter.peak

    short = peak(192)
    assert peak(512) == short
    assert short < 8 * chunk_bytes
