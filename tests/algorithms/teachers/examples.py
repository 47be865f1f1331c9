"""Tiny teachers, and distillation's formula in plain transformers."""

import json

import torch
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from tests import tiny


def save_teacher(folder, kind="qwen3", tokenizer=None, **overrides):
    tiny.make_model(kind, seed=1, **overrides).save_pretrained(folder)
    (tokenizer or tiny.make_tokenizer()).save_pretrained(folder)
    return str(folder)


def with_swapped(first, second):
    """The tiny tokenizer, in which two tokens have each other's ids."""
    own = tiny.make_tokenizer()
    core = json.loads(own.backend_tokenizer.to_str())
    vocabulary = core["model"]["vocab"]
    vocabulary[first], vocabulary[second] = vocabulary[second], vocabulary[first]
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(core)), **own.special_tokens_map)


def with_added(*tokens):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(list(tokens))
    return tokenizer


def plain_distillation(student, teacher, responses, weight=1.0, temperature=1.0, teacher_temperature=None):
    """The on-policy loss whose gradient is a step's, and the KL. A response is (prompt ids, ids, mask, advantage)."""
    terms = []
    gaps = []
    for prompt_ids, ids, mask, advantage in responses:
        mask = torch.tensor(mask, dtype=torch.bool)
        ours = tiny.plain_logprobs(student, prompt_ids, ids, temperature)[mask]
        theirs = tiny.plain_logprobs(teacher, prompt_ids, ids, teacher_temperature or temperature)[mask]
        gaps.append((ours - theirs).detach())
        terms.append(-(advantage - weight * gaps[-1]) * ours)
    return torch.cat(terms).mean(), torch.cat(gaps).mean().item()
