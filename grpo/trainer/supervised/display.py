"""What the user sees of a run on a fixed data set."""

from collections.abc import Iterator, Sequence

from grpo.evaluation.history import Row
from grpo.runtime.numbers import decimal_places
from grpo.runtime.progress import figures
from grpo.trainer.display import Display, held_out_ends, held_out_label, training_ends
from grpo.trainer.method import log_prefix, sets_in

_STEP_LINE = {
    "loss": "loss {:.4f}",
    "accuracy": "accuracy {:.3f}",
    "grad_norm": "grad norm {:.2f}",
    "step_time": "{:.1f} s",
}
_HELD_OUT = ("loss", "accuracy")


class SupervisedDisplay(Display):
    """The console of `grpo sft` and `grpo train-reward`."""

    unit = "example"

    def _step_line(self, row: Row) -> Iterator[str]:
        yield from figures(row, _STEP_LINE)
        for name in sets_in(row, "loss"):
            for metric in _HELD_OUT:
                value = row.get(log_prefix(name) + metric)
                if value is not None:
                    yield f"{held_out_label(name, metric)} {decimal_places(value)}"

    def _summary(self, rows: Sequence[Row]) -> Iterator[list[str]]:
        for name in sets_in(rows[-1], "loss"):
            prefix = log_prefix(name)
            for logged in (logged for logged in rows[-1] if logged.startswith(prefix)):
                ends = held_out_ends(rows, logged)
                if ends:
                    label = held_out_label(name, logged.removeprefix(prefix))
                    basis = f"steps {ends[0]['step']} and {ends[1]['step']}"
                    yield [f"{label} ({basis})", *(decimal_places(row[logged]) for row in ends)]
        yield from training_ends(rows, {"loss": "training loss", "accuracy": "training accuracy"})
