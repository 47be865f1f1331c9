"""A model's own forward pass, made to give the logits of only a few tokens at a time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from grpo.models.forwards import replaced

if TYPE_CHECKING:
    from grpo.models.policy import Policy


class PlainPass:
    """One sequence's pass through the whole model, whose output head reads only the rows that are asked for.

    Models do all sorts to the head's result: scales, caps, biases, masks. So the logits of further rows come from the
    model's `forward` too, called again with its backbone skipped. Rows are counted from the end, as negative indices,
    since some models put tokens of their own in front.
    """

    def __init__(self, policy: "Policy") -> None:
        self._policy = policy
        self._one_token: Tensor | None = None
        self._hidden: Tensor | None = None  # [..., tokens, hidden]: all that the head would have read
        self._all_logits: Tensor | None = None  # of a model that does not call its head as a module
        self._backbone_outputs: dict[nn.Module, Any] = {}

    def run(self, inputs: Mapping[str, Any], rows: Tensor) -> Tensor:
        """Runs the model. Returns the logits at `rows`, as [rows, vocabulary]."""
        self._one_token = inputs["input_ids"].new_zeros(1, 1)

        def select(hidden: Tensor) -> Tensor:
            self._hidden = hidden
            return self.hidden(rows)

        with head_reading(self._policy, select), self._keeping_backbone_outputs():
            logits = self._policy.model(**inputs, use_cache=False).logits.squeeze(0)
        if self._hidden is None:
            self._all_logits = logits
            return logits[rows]
        return logits

    def hidden(self, rows: Tensor) -> Tensor:
        """What `logits` takes, to give the logits at these rows."""
        source = self._all_logits if self._hidden is None else self._hidden
        assert source is not None
        return source[..., rows, :]

    def logits(self, hidden: Tensor) -> Tensor:
        """The head, and all that the model does after it, on a result of `hidden`."""
        if self._all_logits is not None:
            return hidden.clone()
        skipped = {module: partial(_detached, output) for module, output in self._backbone_outputs.items()}
        with replaced(skipped), head_reading(self._policy, lambda _: hidden):
            return self._policy.model(input_ids=self._one_token, use_cache=False).logits.squeeze(0)

    @contextmanager
    def _keeping_backbone_outputs(self) -> Iterator[None]:
        """Most models call their `base_model`, and some the decoder in it. Any other reads one token again."""
        model = self._policy.language_model

        def keep(module: nn.Module, _arguments: Any, output: Any) -> None:
            self._backbone_outputs[module] = _detached(output)

        with ExitStack() as hooks:
            for module in {model.base_model, model.get_decoder()} - {model, model.get_output_embeddings()}:
                hooks.enter_context(module.register_forward_hook(keep))
            yield


@contextmanager
def head_reading(policy: "Policy", change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """A block in which the output head reads `change(hidden)` in place of the `hidden` that the model gives it."""
    head = policy.language_model.get_output_embeddings()
    with ExitStack() as hooks:
        if head is not None:
            hooks.enter_context(head.register_forward_pre_hook(lambda _, given: (change(given[0]), *given[1:])))
        yield


def _detached(output: Any, /, *_: Any, **__: Any) -> Any:
    """A copy of a module's output with no gradient. Further arguments are ignored, so that it can be a `forward`."""
    return tree_map_only(Tensor, Tensor.detach, output)
