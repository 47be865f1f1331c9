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
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=1, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda: bar.advance(task)


def show_policies(results: Figures) -> None:
    columns = {"model": results} | {name: results[name] for name in ("baseline", "difference") if name in results}
    measures = ["reward", *(name for name in results if name.startswith("pass@") and not name.endswith("_interval"))]
    measures += ["mean_length", "clipped_ratio", "failures"]
    _print(["", *columns], [[name, *(_cell(one, name) for one in columns.values())] for name in measures])
    say(f"{results['prompts']} prompts, {results['responses']} responses. Brackets hold 95% intervals.", "dim")
    if any(one.get("failures") for one in columns.values()):
        warn("Responses with no reward are left out of the means.")


def show_rewards(results: Figures) -> None:
    rewards = {results["reward"]: results, **results["others"]}
    rows: list[list[str]] = []

    def add(label: str, name: str, *path: Any) -> None:
        rows.append([label, *(_cell(_at(figures, path), name) for figures in rewards.values())])

    add(f"accuracy ({results['examples']} examples)", "accuracy")
    for subset, figures in results["subsets"].items():
        add(f"  {subset} ({figures['examples']})", "accuracy", "subsets", subset)
    for name in ("ties", "failures", "truncations"):
        add(name, name)
    for key, title in (("rewardbench", "RewardBench"), ("rewardbench2", "RewardBench 2")):
        for section in results[key]:
            add(f"{title}: {section}", section, key)
    for name, label in _LENGTH_BIAS.items():
        add(label, name, "length_bias")
    add("calibration error", "error", "calibration")
    if results["groups"]:
        for name, label in _GROUPS.items():
            add(label, name, "groups")
        for place, best in enumerate(results["groups"]["best_of_n"]):
            add(f"true score, best of {best['n']} (ideal {best['ideal']:.3f})", "truth", "groups", "best_of_n", place)
    _print(["", *rewards], rows)
    say("Brackets hold 95% intervals. A tie or a failure is not a win.", "dim")
    if unranked := results["no_preference"]:
        say(f"In {unranked} more examples no response is truly better, so they have no part in the accuracy.", "dim")
    for one in results["comparisons"]:
        say(f"Accuracy of {one['first']} less that of {one['second']}: {_cell(one, 'difference')}")
    for mistake in results["worst_mistakes"][:_MISTAKES_SHOWN]:
        where = " of ".join(str(part) for part in (mistake["id"], mistake["subset"]) if part is not None)
        say(f"Example {where}: {results['reward']} puts the worse response ahead by {-(mistake['margin'] or 0):.3g}.")
        for name in ("prompt", "better", "worse"):
            say(f"  {name}: {' '.join(mistake[name].split()):.110}", "dim")


def _at(figures: Any, path: Sequence[Any]) -> Figures:
    try:
        for key in path:
            figures = figures[key]
    except (LookupError, TypeError):  # this reward scored too little to have it
        return {}
    return figures or {}


def _cell(figures: Figures, name: str) -> str:
    value, interval = figures.get(name), figures.get(f"{name}_interval")
    text = "" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)
    return f"{text} [{interval[0]:.3f}, {interval[1]:.3f}]" if interval and None not in interval else text


def _print(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(*(Column(literal(title), overflow="fold") for title in header), box=None)
    for row in rows:
        table.add_row(*map(literal, row))
    # In a log file or a pipe there is no edge to wrap at.
    room = console.options if console.is_terminal else console.options.update_width(1000)
    console.print(Segments(console.render(table, room)), crop=False)
