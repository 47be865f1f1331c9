"""What the sweep finds for each model type."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

Verdict = Literal["fast", "plain", "refused", "not buildable", "wrong", "failed"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)


class Errors(NamedTuple):
    """The largest differences from the model's own results."""

    logprobs: float
    gradient: float  # of any one weight tensor, as a share of its gradient's norm
    sampled_logprobs: float


@dataclass(frozen=True)
class Result:
    """The verdict on one model type."""

    model_type: str
    verdict: Verdict
    cause: str = ""  # why it is not fast
    errors: Errors | None = None  # if it got as far as the comparison
    rounding_ratio: float | None = None  # the error in bf16, as a multiple of that of the model's own bf16 pass

    @property
    def is_fault(self) -> bool:
        return self.verdict in ("wrong", "failed")


def summary(results: Sequence[Result]) -> str:
    """How many types have each verdict, and the share that is fast."""
    counts = Counter(result.verdict for result in results)
    text = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS) + "."
    built = len(results) - counts["not buildable"]
    if built:
        text += f" Of the {built} that build, {counts['fast'] / built:.0%} are fast."
    return text
