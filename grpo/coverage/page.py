"""Writes the sweep's results as a Markdown page, which is the manual's docs/coverage.md."""

import re
from collections import defaultdict
from collections.abc import Sequence

import transformers

from grpo.coverage.results import VERDICTS, Result, summary
from grpo.coverage.sizes import HIDDEN, WINDOW
from grpo.coverage.sweep import MOST_ROUNDING, TOLERANCE

_INTRODUCTION = f"""\
# Which models train

Look up your model by the `model_type` in its `config.json`. To check types with the libraries that you have installed:

```bash
grpo coverage qwen3 gpt_oss
```

With no types it checks every causal-LM type in transformers, offline, in a few minutes on a CPU. It exits with 1 if any
is wrong or failed. `grpo coverage --output docs/coverage.md` writes this page.

| Result | Means |
| --- | --- |
| fast | Prefixes are shared, in training and in the local engine |
| plain | It trains through its own forward pass, which is exact and slower |
| refused | A run stops before its first step, and says why |
| not buildable | No tiny model of the type could be made and run, so nothing is known |
| wrong | An error is above {TOLERANCE:g}, or a model that reads later tokens is not refused |
| failed | A run would end in a traceback |"""

_METHOD = f"""\
## What is checked

Each type's default config is shrunk to a width of {HIDDEN}, with one layer of each kind. Windows and the budgets of
sparse attention become {WINDOW} tokens, which the inputs outrun. A type that also serves as an encoder gets
`is_decoder`. The model has random weights, and is saved and then loaded by a `grpo.Learner`.

Three errors are then measured against the model's own forward pass over one unpadded sequence at a time: in log-probs
over a branching tree, in each weight tensor's gradient as a share of its norm, and in the log-probs that the local
engine samples with, over prompts of uneven length and a second turn. The table gives the largest.

Those are in fp32. The model then trains and samples in bf16, where its median error against fp32 may be at most
{MOST_ROUNDING} times that of its own bf16 pass. A type gets the worse result of the two precisions.

The check is of text, on a CPU, with all weights trained. A checkpoint may turn on options that its type's default
lacks, so every run also [checks its own model](architecture.md#the-check)."""


def as_markdown(results: Sequence[Result]) -> str:
    """The whole page, with a row for each verdict and cause."""
    rows = ["| Result | Cause | Largest error | Types |", "| --- | --- | --- | --- |"]
    for verdict in VERDICTS:
        by_cause = defaultdict(list)
        for result in results:
            if result.verdict == verdict:
                by_cause[_general_cause(result.cause)].append(result)
        rows += [_row(cause, group) for cause, group in sorted(by_cause.items())]
    heading = f"## Results\n\nWith transformers {transformers.__version__}: {summary(results)}"
    return "\n\n".join([_INTRODUCTION, heading, "\n".join(rows), _METHOD]) + "\n"


def _general_cause(cause: str) -> str:
    """A cause's first sentence, without the figure or the quoted error that is one model's own."""
    return re.split(r"\. | \(\w+Error: | by \d", cause)[0].removesuffix(".")


def _row(cause: str, group: Sequence[Result]) -> str:
    errors = [max(result.errors) for result in group if result.errors]
    largest = f"{max(errors):.0e}" if errors else ""
    types = ", ".join(f"`{result.model_type}`" for result in group)
    cells = [group[0].verdict, cause.replace("|", "\\|"), largest, types]
    return f"| {' | '.join(cells)} |"
