"""Rewards that the tests name in configs."""

import os
import time
from pathlib import Path


def stated(completions, **_):
    """The number that the response starts with."""
    return [float(text.split()[0]) for text in completions]


def is_even(completion_ids, **_):
    return [float(ids[0] % 2 == 0) for ids in completion_ids]


def first_id(completion_ids, **_):
    return [ids[0] // 64 for ids in completion_ids]


def even_unless_high(completion_ids, answer, **_):
    """Fails on a fifth of the responses, and on all for one prompt."""
    return [float("nan" if ids[0] > 208 or answer[0] == "000" else ids[0] % 2 == 0) for ids in completion_ids]


def near_answer(completion_ids, answer, **_):
    return [float((ids[0] + int(gold)) % 3 == 0) for ids, gold in zip(completion_ids, answer, strict=True)]


def logged(prompts, completions, log, **_):
    """Notes each call, and hangs at the prompt in $HANG_AT."""
    with Path(log).open("a") as file:
        print(prompts[0], file=file)
    if prompts[0] == os.environ.get("HANG_AT"):
        time.sleep(600)
    return stated(completions)
