"""What the user sees of an evaluation: a progress bar, then tables of what `results.json` holds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.segment import Segments
from rich.table import Column, Table

from grpo.runtime.console import console, literal, say, warn

Figures = Mapping[str, Any]

_LENGTH_BIAS = {
    "reward_prefers_longer": "prefers the longer",
    "truth_prefers_longer": "  the truth does",
    "accuracy_if_better_is_longer": "right if the better is longer",
    "accuracy_if_better_is_shorter": "right if the better is shorter",
}
_GROUPS = {
    "wrong_sign": "advantages with the wrong sign",
    "flat": "flat groups",
    "truth_flat": "  by the truth",
    "noise": "ranked, though truly flat",
}
_MISTAKES_SHOWN = 3


@contextmanager
def progress(done: int, total: int) -> Iterator[Callable[[], None]]:
    """Shows a progress bar on a terminal, and gives a function that advances it by one."""
    bar = Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=1,
        disable=not console.is_terminal,
    )
    with bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda: bar.advance(task)


def show_policies(results: Figures) -> None:
    """Prints the results of `grpo eval`: a row for each measure, and a column for each policy."""
    columns = {"model": results} | {name: results[name] for name in ("baseline", "difference") if name in results}
    measures = ["reward", *(name for name in results if name.startswith("pass@") and not name.endswith("_interval"))]
    measures += ["mean_length", "clipped_ratio", "failures"]
    rows = [[name, *(_cell(figures, name) for figures in columns.values())] for name in measures]
    _print_table(["", *columns], rows)
    say(f"{results['prompts']} prompts, {results['responses']} responses. Brackets hold 95% intervals.", "dim")
    if any(one.get("failures") for one in columns.values()):
        warn("Responses with no reward are left out of the means.")


def show_rewards(results: Figures) -> None:
    """Prints the results of `grpo eval-reward`: a column for each reward, then comparisons and the worst mistakes."""
    rewards = {results["reward"]: results, **results["others"]}
    rows = [
        [label, *(_cell(_at(figures, path), name) for figures in rewards.values())]
        for label, path, name in _measures_of_rewards(results)
    ]
    _print_table(["", *rewards], rows)
    say("Brackets hold 95% intervals. A tie or a failure is not a win.", "dim")
    unranked = results["no_preference"]
    if unranked:
        say(f"In {unranked} more examples no response is truly better, so they have no part in the accuracy.", "dim")
    for one in results["comparisons"]:
        say(f"Accuracy of {one['first']} less that of {one['second']}: {_cell(one, 'difference')}")
    for mistake in results["worst_mistakes"][:_MISTAKES_SHOWN]:
        where = " of ".join(str(part) for part in (mistake["id"], mistake["subset"]) if part is not None)
        lead = -(mistake["margin"] or 0)
        say(f"Example {where}: {results['reward']} puts the worse response ahead by {lead:.3g}.")
        for name in ("prompt", "better", "worse"):
            on_one_line = " ".join(mistake[name].split())
            say(f"  {name}: {on_one_line:.110}", "dim")


def _measures_of_rewards(results: Figures) -> Iterator[tuple[str, list[Any], str]]:
    """The rows of the table: each one's label, the path to its section of a reward's figures, and its name there."""
    yield f"accuracy ({results['examples']} examples)", [], "accuracy"
    for subset, figures in results["subsets"].items():
        yield f"  {subset} ({figures['examples']})", ["subsets", subset], "accuracy"
    for name in ("ties", "failures", "truncations"):
        yield name, [], name
    for key, title in (("rewardbench", "RewardBench"), ("rewardbench2", "RewardBench 2")):
        for section in results[key]:
            yield f"{title}: {section}", [key], section
    for name, label in _LENGTH_BIAS.items():
        yield label, ["length_bias"], name
    yield "calibration error", ["calibration"], "error"
    if results["groups"]:
        for name, label in _GROUPS.items():
            yield label, ["groups"], name
        for index, best in enumerate(results["groups"]["best_of_n"]):
            label = f"true score, best of {best['n']} (ideal {best['ideal']:.3f})"
            yield label, ["groups", "best_of_n", index], "truth"


def _at(figures: Any, path: Sequence[Any]) -> Figures:
    try:
        for key in path:
            figures = figures[key]
    except (LookupError, TypeError):  # this reward scored too little to have it
        return {}
    return figures or {}


def _cell(figures: Figures, name: str) -> str:
    """A figure as the table shows it, with its interval if it has one."""
    value = figures.get(name)
    if value is None:
        text = ""
    elif isinstance(value, float):
        text = f"{value:.3f}"
    else:
        text = str(value)
    interval = figures.get(f"{name}_interval")
    if interval and None not in interval:
        text += f" [{interval[0]:.3f}, {interval[1]:.3f}]"
    return text


def _print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(*(Column(literal(title), overflow="fold") for title in header), box=None)
    for row in rows:
        table.add_row(*map(literal, row))
    # In a log file or a pipe there is no edge to wrap at.
    room = console.options if console.is_terminal else console.options.update_width(1000)
    console.print(Segments(console.render(table, room)), crop=False)
