"""How many tokens go through the model at once."""

from collections.abc import Sequence

from grpo.learner.config import OptimConfig
from grpo.learner.sharding.interface import Sharding
from grpo.learner.trials import NO_LIMIT
from grpo.models.hardware import working_memory
from grpo.models.packing import MicroBatch, examples_of, model_inputs, tree_tokens
from grpo.models.policy import Policy
from grpo.records import Sample
from grpo.runtime.console import warn
from grpo.runtime.errors import RunError
from grpo.runtime.ranks import Ranks

_MAX_AUTO_TOKENS = 16384
_CPU_ACTIVATION_BYTES = 5 * 2**28
_REMEDIES = (
    "set optim.activation_checkpointing, train an adapter (lora.rank), or lower rollout.max_completion_length or "
    "data.max_prompt_length"
)


def head_bytes(policy: Policy) -> int:
    """The most that the head takes: a chunk's logits, their gradient, and the head's own."""
    return 3 * policy.head_chunk_bytes


class TokenBudget:
    """The most tokens in a micro-batch: `optim.tokens_per_micro_batch`, or what fits, lowered if memory runs out.

    It is not saved, since a resume may have more memory or other settings.
    """

    def __init__(self, sharding: Sharding, optim: OptimConfig, bytes_per_token: int, can_repeat: bool) -> None:
        """`can_repeat` says whether a pass that ran out of memory can be tried again."""
        self._sharding = sharding
        self._optim = optim
        self._bytes_per_token = bytes_per_token
        self._can_repeat = can_repeat
        self._ceiling = NO_LIMIT
        self._memory: int | None = None

    def tokens(self, samples: Sequence[Sample]) -> int:
        if not self._sharding.policy.fast:
            return 0  # the plain path takes one example at a time
        asked = self._optim.tokens_per_micro_batch
        return min(self._auto(samples) if asked == "auto" else asked, self._ceiling)

    def measure_again(self) -> None:
        """Free memory is measured once for each update, so that its passes are packed, and round, alike."""
        self._memory = None

    def agree(self, ranks: Ranks) -> None:
        """Gives every rank the lowest budget that any has fallen to. All ranks call it together."""
        self._ceiling = min(ranks.all_gather(self._ceiling))

    def lower(self, batches: Sequence[MicroBatch], cause: str) -> None:
        """Halves the budget after one of `batches` ran out of memory, or raises where that would not help."""
        sizes = [len(batch.tree.ids) for batch in batches if len(examples_of(batch.samples)) > 1]
        if not sizes:
            raise RunError(f"A training pass ran out of memory with one response in it. To fit, {_REMEDIES}. {cause}")
        half = max(sizes) // 2
        if not self._can_repeat:
            raise RunError(
                f"A training pass of up to {max(sizes)} tokens ran out of memory, and under ZeRO or FSDP it cannot "
                f"be repeated. Resume with optim.tokens_per_micro_batch {half or 1}, or {_REMEDIES}. {cause}"
            )
        self._ceiling = half
        warn(
            f"A training pass ran out of memory, and is repeated in smaller pieces with the same gradient. "
            f"From now on optim.tokens_per_micro_batch is at most {half}."
        )

    def _auto(self, samples: Sequence[Sample]) -> int:
        sharding = self._sharding
        device = sharding.policy.device
        if self._memory is None:
            to_come = sharding.gradient_bytes + sharding.optimizer_bytes_to_come + head_bytes(sharding.policy)
            self._memory = working_memory(device, to_come, _CPU_ACTIVATION_BYTES)
        bytes_per_token = self._bytes_per_token + self._state_bytes_per_token(samples)
        # Under a budget near the prompt's length, each response or branch would compute the prompt again.
        roomy = 2 * max((int(sample.loss_mask.argmax()) for sample in samples), default=0)
        if device.type == "cpu":  # RAM has the slack
            return max(min(self._memory // bytes_per_token, _MAX_AUTO_TOKENS), roomy)
        # The longest sample has to fit in any case, so shorter ones may share a pass of its size.
        longest = max((len(model_inputs(sample)) for sample in samples), default=0)
        memory = max(self._memory, longest * self._bytes_per_token)
        return min(memory // bytes_per_token, max(_MAX_AUTO_TOKENS, roomy))

    def _state_bytes_per_token(self, samples: Sequence[Sample]) -> int:
        """A hybrid keeps the state from which each response starts, which outweighs the tokens of a short one."""
        state_bytes = self._sharding.policy.survey.state_bytes
        if not state_bytes or not samples or self._optim.activation_checkpointing:
            return 0
        return state_bytes * len(samples) // tree_tokens(samples)
