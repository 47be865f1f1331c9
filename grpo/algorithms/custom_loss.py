"""A user's loss. It sees one sequence at a time, so it cannot depend on how the batch was split."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from grpo.algorithms.config import LossConfig
from grpo.algorithms.losses import LOSSES, Tokens, Totals
from grpo.learner.user_function import UserFunction
from grpo.rewards.importing import find_function, import_function
from grpo.runtime.errors import RunError, UserError

_PER_TOKEN = ("ratio", "logprobs", "old_logprobs", "sampler_logprobs", "ref_logprobs", "entropy", "advantages")


class CustomLoss:
    """The function that `loss.type` names, as a term of `policy_loss`."""

    def __init__(self, source: str, code: bytes | None) -> None:
        """`code` is the text of its file when the run began."""
        self._source = source
        self._code = code
        function = import_function(source, code, "loss.type")
        self._function = UserFunction(f"loss.type: {source}", function, (*_PER_TOKEN, "mean_length"))
        self.needs_reference = "ref_logprobs" in self._function.wanted

    def __reduce__(self) -> tuple[Any, ...]:
        """Another rank imports the file for itself, since what it defines may not pickle."""
        return CustomLoss, (self._source, self._code)

    def __call__(self, tokens: Tokens, ratio: Tensor, totals: Totals) -> Tensor:
        """Each token's loss."""
        given = ratio, tokens.logprobs, tokens.old, tokens.sampler, tokens.reference, tokens.entropy, tokens.advantages
        lengths = tokens.sequence.unique_consecutive(return_counts=True)[1].tolist()
        # Copies, since a change in place would reach the other terms of the loss.
        columns = {
            name: [part.clone() for part in values.split(lengths)]
            for name, values in zip(_PER_TOKEN, given, strict=True)
            if values is not None and name in self._function.wanted
        }
        losses = []
        for index, length in enumerate(lengths):
            arguments = {name: parts[index] for name, parts in columns.items()}
            loss = self._function(arguments | {"mean_length": totals.tokens / totals.responses})
            if not isinstance(loss, Tensor) or loss.shape != (length,):
                raise self._function.wrong_result(f"a tensor with a loss for each of the {length} tokens", loss)
            losses.append(loss)
        # It may give constants for some responses, and those may fill a micro-batch.
        return torch.cat(losses) + 0 * tokens.logprobs

    def try_out(self) -> None:
        """On two made-up responses, so that a mistake shows before the model loads."""
        logprobs = torch.linspace(-2, -1, 16)
        response = torch.arange(16) // 8
        fixed = Tokens(
            logprobs=logprobs,
            entropy=-logprobs,
            old=logprobs,
            sampler=logprobs,
            reference=logprobs - 0.1,
            advantages=1.0 - 2 * response,
            sequence=response,
            length=torch.full((16,), 8),
        )
        moving = logprobs.clone().requires_grad_()
        try:
            with torch.enable_grad():
                tokens = replace(fixed, logprobs=moving, entropy=-moving)
                losses = self(tokens, (moving - logprobs).exp(), Totals(16, 2, 8))
                (gradient,) = torch.autograd.grad(losses, moving, torch.ones(16))
            if not gradient.any():
                raise self._function.wrong_result("losses that have a gradient", losses.detach())
        except RunError as error:
            raise UserError(str(error)) from None


def custom_loss(config: LossConfig) -> CustomLoss | None:
    """The user's loss, found and tried out, if `loss.type` names one."""
    if config.type in LOSSES:
        return None
    _, code = find_function(config.type, "loss.type")
    loss = CustomLoss(config.type, code)
    loss.try_out()
    return loss
