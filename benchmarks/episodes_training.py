"""The training pass on a group of 10-turn episodes, beside plain transformers with a row for each call.

It also counts the tokens that the learner computes, at 10 turns and at 100.
"""

import argparse
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.workloads import MODEL
from grpo import GRPOConfig, Learner, Sample

TARGET = 4.0  # times a row for each call
TOLERANCE = 1e-4  # of the gradient's norm
TURNS = 10
ADVANTAGES = (1.5, -0.5, 0.25, -1.25)  # one for each episode of the group
_WORDS = range(100, 250)  # ids that are ordinary tokens in any vocabulary


@dataclass(frozen=True)
class Shape:
    """The tokens of an episode. The group shares a prompt, and in each turn the policy reads a message and writes."""

    thinking: int  # of those written in a turn, how many the agent leaves out of later calls
    prompt: int = 200
    message: int = 50
    written: int = 30


SHAPES = {"one sequence": Shape(thinking=0), "every turn a branch": Shape(thinking=20)}


def make_calls(shape: Shape, turns: int) -> list[list[Sample]]:
    """For each episode of a group, a sample for each call: its whole context, and the reply."""
    generator = np.random.default_rng(0)
    words = partial(generator.integers, _WORDS.start, _WORDS.stop, dtype=np.int32)
    prompt = words(shape.prompt)
    episodes = []
    for advantage in ADVANTAGES:
        history = prompt
        calls = []
        for _ in range(turns):
            context = np.concatenate([history, words(shape.message)])
            reply = words(shape.written)
            ids = np.concatenate([context, reply])
            calls.append(Sample(ids, np.arange(len(ids)) >= len(context), {"advantage": advantage}))
            history = np.concatenate([context, reply[shape.thinking :]])
        episodes.append(calls)
    return episodes


def as_sequences(shape: Shape, episodes: Sequence[Sequence[Sample]]) -> list[Sample]:
    """The samples that a run makes of these calls. Calls that each go on from the last are one sequence."""
    if shape.thinking:
        return list(chain.from_iterable(episodes))
    samples = []
    for calls in episodes:
        loss_mask = np.zeros(len(calls[-1].ids), np.bool_)
        for call in calls:
            loss_mask[: len(call.ids)] |= call.loss_mask
        samples.append(Sample(calls[-1].ids, loss_mask, calls[-1].arrays))
    return samples


def policy_gradient(logprobs: Tensor, advantage: Tensor) -> Tensor:
    return -advantage * logprobs


def plain_pass(model: Any, calls: Sequence[Sample], batch_tokens: int) -> None:
    """A row for each call. A batch has rows of one length, so there is no padding, and only a reply gets logits."""
    for batch in _batches(calls, batch_tokens):
        ids = torch.from_numpy(np.stack([call.ids for call in batch])).long()
        written = int(batch[0].loss_mask.sum())
        logits = model(input_ids=ids[:, :-1], logits_to_keep=written, use_cache=False).logits
        logprobs = logits.float().log_softmax(-1).gather(-1, ids[:, -written:, None])[..., 0]
        advantages = torch.tensor([[call.arrays["advantage"]] for call in batch])
        policy_gradient(logprobs, advantages).sum().backward()


def _batches(calls: Sequence[Sample], batch_tokens: int) -> Iterator[list[Sample]]:
    for length, members in groupby(sorted(calls, key=lambda call: len(call.ids)), lambda call: len(call.ids)):
        rows = list(members)
        size = max(batch_tokens // length, 1)
        yield from (rows[start : start + size] for start in range(0, len(rows), size))


@dataclass(frozen=True)
class Pass:
    """What a forward and backward pass took, and what it gave."""

    seconds: float
    tokens: int  # that went into the model
    gradient: Tensor


def measured(model: Any, run: Callable[[], object]) -> Pass:
    """Runs a pass. The gradient that it adds to the model is taken out of it again."""
    sizes = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel())):
        began = time.perf_counter()
        run()
        seconds = time.perf_counter() - began
    gradient = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    model.zero_grad()
    return Pass(seconds, sum(sizes), gradient)


def our_pass(learner: Learner, samples: Sequence[Sample]) -> Pass:
    result = measured(learner.model, partial(learner.forward_backward, samples, policy_gradient))
    learner.zero_grad()
    return result


def tokens_computed(learner: Learner, shape: Shape, turns: int) -> int:
    return our_pass(learner, as_sequences(shape, make_calls(shape, turns))).tokens


def compare_speed(turns: int, batch_tokens: int) -> dict[str, bool]:
    """Each figure, and whether it meets its target."""
    learner = Learner(MODEL, GRPOConfig(precision="fp32"), max_length=2048)
    plain = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    print(f"{MODEL} in fp32 on {torch.get_num_threads()} threads, {len(ADVANTAGES)} episodes of {turns} turns")
    warm_up = [make_calls(Shape(thinking=0), turns=1)[0][0]]
    our_pass(learner, warm_up)
    measured(plain, partial(plain_pass, plain, warm_up, batch_tokens))
    results = {}
    for name, shape in SHAPES.items():
        episodes = make_calls(shape, turns)
        ours = our_pass(learner, as_sequences(shape, episodes))
        theirs = measured(plain, partial(plain_pass, plain, list(chain.from_iterable(episodes)), batch_tokens))
        for side, one in (("grpo", ours), ("a row for each call", theirs)):
            print(f"{name:20} {side:20} {one.tokens:6} tokens {one.seconds:6.1f} s", flush=True)
        ratio = theirs.seconds / ours.seconds
        error = float((ours.gradient - theirs.gradient).norm() / theirs.gradient.norm())
        results[f"{name}: {ratio:.2f}x a row for each call, target {TARGET}x"] = ratio >= TARGET
        results[f"{name}: the gradients differ by {error:.1e} of their norm, target {TOLERANCE}"] = error < TOLERANCE
    return results


def compare_growth() -> dict[str, bool]:
    """On a model of one small layer, so that the micro-batches are the largest that `auto` makes."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1}
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    config = AutoConfig.for_model("llama", vocab_size=len(tokenizer), max_position_embeddings=16384, **sizes)
    model = AutoModelForCausalLM.from_config(config)
    learner = Learner(model, GRPOConfig(precision="fp32"), tokenizer=tokenizer)
    results = {}
    for name, shape in SHAPES.items():
        few = tokens_computed(learner, shape, TURNS)
        many = tokens_computed(learner, shape, 10 * TURNS)
        figure = f"{name}: {few} tokens at {TURNS} turns and {many} at {10 * TURNS}, {many / few:.2f}x, target 10x"
        results[figure] = many <= 10 * few
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=TURNS, help="of the episodes that are timed")
    parser.add_argument("--batch-tokens", type=int, default=1024, help="the most in a batch of plain transformers")
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    results = compare_speed(args.turns, args.batch_tokens) | compare_growth()
    for figure, is_met in results.items():
        print(f"{figure}: {'met' if is_met else 'MISSED'}")
    raise SystemExit(not all(results.values()))


if __name__ == "__main__":
    main()
