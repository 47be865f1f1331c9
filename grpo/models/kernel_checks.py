"""Tries each kernel on a model's own sizes, forwards and backwards, against the formula that it stands for."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpo.models.accumulation import add_product
from grpo.models.attention.flex import NARROWEST_HEAD
from grpo.models.attention.interface import Attend, AttentionOptions, capped
from grpo.models.fused import gated, rms_norm, rotated
from grpo.models.kernels import Kernels
from grpo.models.memory import is_out_of_memory
from grpo.models.mixing.hybrids import kernel_packages
from grpo.models.mixing.interface import Mixing, Recurrence
from grpo.models.mixing.tree import TreeRecurrence
from grpo.models.packing import TokenTree, build_tree
from grpo.models.policy import Policy
from grpo.models.scores import Scoring
from grpo.models.survey import AttentionLayer, Survey
from grpo.runtime.console import warn
from grpo.runtime.errors import brief

Function = Callable[..., Tensor | Sequence[Tensor]]

# The relative error that rounding explains.
_ROUNDING = {torch.float32: 1e-4, torch.bfloat16: 0.03, torch.float16: 0.005}
_TOKENS = 24


class Mismatch(Exception):
    """A kernel ran, and gave a wrong result."""


def choose_kernels(policy: Policy, trains: bool) -> None:
    """Turns on the kernels of a pass over a tree that suit the device and are right on it."""
    layers = policy.survey.attention_layers
    attention = partial(check_attention, layers=layers, trains=trains)
    is_fused = policy.kernels.fused_layers
    policy.kernels = Kernels()
    if is_fused:
        try_kernel(policy, "fused_layers", partial(_check_fused, trains=trains))
    if policy.device.type == "cpu":
        try_kernel(policy, "cpu_flash_attention", attention)
    if policy.device.type == "cuda":
        try_kernel(policy, "compiled_layers", partial(_check_compiled, trains=trains))
        is_wide_enough = all(min(layer.key_width, layer.value_width) >= NARROWEST_HEAD for layer in layers)
        if is_wide_enough and not policy.survey.is_sparse:
            try_kernel(policy, "flex_attention", attention)
        if trains and policy.compute_dtype != torch.float32:
            try_kernel(policy, "fp32_accumulation", _check_accumulation)
        is_installed = kernel_packages(policy.mixing_layers.recurrent)
        if any(is_installed.values()) and policy.compute_dtype != torch.float32:
            try_kernel(policy, "recurrent_packages", partial(check_recurrences, trains=trains))


def try_kernel(policy: Policy, name: str, check: Callable[[Policy], None]) -> None:
    """Turns on the kernel `name` if `check` passes with it, and otherwise warns. Running out of memory is raised."""
    candidate = replace(policy.kernels, **{name: True})
    try:
        with policy.using(candidate):
            check(policy)
    except Exception as error:  # a compiler or a kernel can fail in any way
        if is_out_of_memory(error):
            raise
        cause = error if isinstance(error, Mismatch) else brief(error)
        warn(f"The kernel {name} failed its check on {policy.device}, so a slower exact one runs instead. {cause}")
    else:
        policy.kernels = candidate


def check_close(what: str, found: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """Raises `Mismatch` unless the two are as close as rounding in `dtype` explains."""
    error = (torch.dist(found.float(), expected.float()) / expected.float().norm()).item()
    if not error <= _ROUNDING[dtype] and not found.equal(expected.to(found.dtype)):
        raise Mismatch(f"Its {what} is off by {error:.2g} of its size, and rounding explains {_ROUNDING[dtype]:g}.")


def random_tensors(policy: Policy, *shapes: Sequence[int]) -> list[Tensor]:
    """Normal random tensors, from a generator of their own, which leaves the run's random numbers as they were."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(*shape, generator=generator).to(policy.device, policy.compute_dtype) for shape in shapes]


def dense_attention(tree: TokenTree, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """Attention over a tree by its definition, with a T x T mask."""
    tokens = np.arange(len(tree.ids))[:, None]
    visible = (tokens >= tokens.T) & (tokens < tree.ends)
    visible &= tree.positions[:, None] - tree.positions < (options.window or np.inf)
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    scores = capped(torch.einsum("qhd,khd->hqk", query, key) * options.scale, options.softcap)
    scores = scores.masked_fill(~torch.from_numpy(visible).to(query.device), -torch.inf)
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks[:, None, None].expand(-1, len(query), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(key)], value)


def check_attention(policy: Policy, layers: Sequence[AttentionLayer], trains: bool) -> None:
    """The policy's tree attention must equal `dense_attention`.

    The tree has several blocks, some seen wholly and some in part, and the window is short enough to cut through it.
    """
    tree = _branching_tree()
    tokens = len(tree.ids)

    def run(
        attend: Attend, options: AttentionOptions, query: Tensor, key: Tensor, value: Tensor, *sinks: Tensor
    ) -> Tensor:
        return attend(query, key, value, replace(options, sinks=sinks[0] if sinks else None))

    for layer in layers:
        options = replace(layer.options, window=300 if layer.options.window else None)
        sink_shapes = [(layer.heads,)] if layer.has_sinks else []
        inputs = random_tensors(policy, *layer.shapes(tokens), *sink_shapes)
        inputs[0] /= options.scale * layer.key_width**0.5  # scores of about 1
        attend = policy.kernels.tree_attention(tree, np.arange(tokens), policy.device)
        formula = partial(run, partial(dense_attention, tree), options)
        compare("attention", partial(run, attend, options), formula, inputs, trains)


def check_recurrences(policy: Policy, trains: bool) -> None:
    """The policy's recurrences must equal transformers' PyTorch forms, over a tree and in a decoding step."""
    tree = _branching_tree()
    recur = TreeRecurrence(tree, np.arange(len(tree.ids)), policy.device)
    found = _first_recurrences(policy, tree)
    with policy.using(Kernels()):
        expected = _first_recurrences(policy, tree)
    for (recurrence, inputs), (reference, _) in zip(found, expected, strict=True):
        what = type(recurrence).__name__
        compare(what, partial(recur, recurrence), partial(recur, reference), inputs, trains)
        compare(f"{what} step", partial(_two_steps, recurrence), partial(_two_steps, reference), inputs, trains=False)


def _first_recurrences(policy: Policy, tree: TokenTree) -> list[tuple[Recurrence, Sequence[Tensor]]]:
    """The model's first recurrence of each kind, with real inputs for each token of the tree."""
    first: dict[type, tuple[Recurrence, Sequence[Tensor]]] = {}
    recur = TreeRecurrence(tree, np.arange(len(tree.ids)), policy.device)

    def note(recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        weights = {name: one.clone() for name, one in vars(recurrence).items() if isinstance(one, Tensor)}
        own: Any = recurrence
        first.setdefault(type(recurrence), (replace(own, **weights), inputs))  # ZeRO-3 frees the layer's own
        return recur(recurrence, *inputs)

    ids = np.random.default_rng(0).integers(policy.text_config.vocab_size, size=len(tree.ids) + 1)
    policy.read(ids, Mixing(Survey().attend, note))
    return list(first.values())


def _two_steps(recurrence: Recurrence, *inputs: Tensor) -> Tensor:
    """The output of a second decoding step, which reads the state that the first one wrote."""
    state = torch.stack([recurrence.empty_state(inputs)] * 3)
    recurrence.step([part[:3] for part in inputs], state)
    return recurrence.step([part[3:6] for part in inputs], state)


def _branching_tree() -> TokenTree:
    lead = np.zeros(280, np.int32)
    return build_tree([np.append(lead, np.full(size, size, np.int32)) for size in (5, 130, 20)])


def _check_fused(policy: Policy, trains: bool) -> None:
    """The fused norm, gate and rotation must equal their formulas."""
    compiler = policy.kernels.compiler
    hidden = policy.text_config.hidden_size
    inner = policy.text_config.intermediate_size

    def plain_norm(inputs: Tensor, weight: Tensor) -> Tensor:
        return weight * inputs / (inputs.square().mean(-1, keepdim=True) + 1e-6).sqrt()

    def plain_gate(gate: Tensor, up: Tensor) -> Tensor:
        return gate * gate.sigmoid() * up

    inputs = random_tensors(policy, (_TOKENS, hidden), (hidden,))
    compare("norm", partial(rms_norm, epsilon=1e-6), plain_norm, inputs, trains)
    inputs = random_tensors(policy, (_TOKENS, inner), (_TOKENS, inner))
    compare("gate", partial(gated, compiler=compiler), plain_gate, inputs, trains)

    layer = policy.survey.attention_layers[0]
    width = layer.key_width
    shapes = (_TOKENS, layer.heads, width), (_TOKENS, layer.kv_heads, width), (_TOKENS, width // 2)
    *inputs, angles = random_tensors(policy, *shapes)
    cos = angles.cos().repeat(1, 2)
    sin = angles.sin().repeat(1, 2)

    def plain_rotation(*parts: Tensor) -> list[Tensor]:
        turn = torch.polar(torch.ones_like(angles.float()), angles.float())[:, None]
        turned = [torch.complex(*part.chunk(2, -1)) * turn for part in parts]
        return [torch.cat([part.real, part.imag], -1) for part in turned]

    compare("rotation", partial(rotated, cos=cos, sin=sin, compiler=compiler), plain_rotation, inputs, trains)


def _check_compiled(policy: Policy, trains: bool) -> None:
    """The compiled layers and the compiled log-probs must equal their formulas."""
    if policy.kernels.fused_layers:
        _check_fused(policy, trains)
    vocabulary = policy.text_config.vocab_size
    targets = torch.arange(_TOKENS, device=policy.device) % vocabulary

    def logprobs(logits: Tensor) -> Tensor:
        return Scoring(targets, temperature=1.0, compiler=policy.kernels.compiler)(logits).logprobs

    def plain_logprobs(logits: Tensor) -> Tensor:
        return -torch.nn.functional.cross_entropy(logits, targets, reduction="none")

    (logits,) = random_tensors(policy, (_TOKENS, vocabulary))
    compare("log-prob", logprobs, plain_logprobs, [4 * logits], trains)


def _check_accumulation(policy: Policy) -> None:
    """A weight's gradient, added in place, must equal the sum in fp32."""
    hidden = policy.text_config.hidden_size
    earlier, d_outputs, inputs = random_tensors(policy, (hidden, hidden), (_TOKENS, hidden), (_TOKENS, hidden))
    total = earlier.float()
    add_product(total, d_outputs.T, inputs)
    check_close("sum", total, earlier.float() + d_outputs.T.float() @ inputs.float(), torch.float32)


def compare(what: str, kernel: Function, formula: Function, inputs: Sequence[Tensor], trains: bool) -> None:
    """Checks a kernel's result, and its gradients if the policy `trains`, against a formula that runs in fp32.

    A pass that needs no gradient may take another kernel, so that is always tried too.
    """
    expected = _result_and_gradients(formula, [part.float() for part in inputs], trains)
    (result,) = _result_and_gradients(kernel, inputs, trains=False)
    check_close(what, result, expected[0], inputs[0].dtype)
    if not trains:
        return
    found = _result_and_gradients(kernel, inputs, trains)
    check_close(what, found[0], expected[0], inputs[0].dtype)
    for own, exact in zip(found[1:], expected[1:], strict=True):
        check_close(f"{what}'s gradient", own, exact, inputs[0].dtype)


def _result_and_gradients(function: Function, inputs: Sequence[Tensor], trains: bool) -> list[Tensor]:
    with torch.set_grad_enabled(trains):
        inputs = [part.detach().requires_grad_(trains).clone() for part in inputs]
        results = function(*inputs)
        if isinstance(results, Tensor):
            results = [results]
        flat = torch.cat([part.flatten() for part in results])
    if not trains:
        return [flat.detach()]
    weights = torch.arange(len(flat), device=flat.device).sin().to(flat.dtype)
    return [flat.detach(), *torch.autograd.grad(flat, inputs, weights)]
