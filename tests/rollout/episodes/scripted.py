"""A real model that says what it is told to, and tools that a config can name."""

import os
import signal
import time
from dataclasses import dataclass

import torch

from tests.tiny import EOS, make_model


def save_scripted(folder, tokenizer, turns):
    """`turns` maps a token to the tokens that the model says after it, before EOS. It knows only the last token."""
    following = {}
    for cue, said in turns.items():
        ids = tokenizer.convert_tokens_to_ids([cue, *said])
        following |= dict(zip(ids, [*ids[1:], EOS], strict=True))
    model = make_model(vocab_size=len(tokenizer), num_hidden_layers=1)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        for place, (token, next_token) in enumerate(following.items()):
            model.model.embed_tokens.weight[token, place] = 1
            model.lm_head.weight[next_token, place] = 10
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@dataclass
class Place:
    process: int


def locate() -> Place:
    """Tells where it runs, under an alarm."""
    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.signal(signal.SIGALRM, earlier)
    return Place(os.getpid())


def hang() -> None:
    """Never returns."""
    time.sleep(600)


def crash() -> None:
    """Ends its process."""
    os.kill(os.getpid(), 9)
