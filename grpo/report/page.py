"""Writes the report: one HTML file with every section, and with the charting library inside it."""

import base64
import hashlib
from collections.abc import Sequence
from datetime import datetime
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from grpo.report.choices import choices
from grpo.report.curves import curves
from grpo.report.fates import fates
from grpo.report.groups import collections
from grpo.report.overview import overview
from grpo.report.pictures import pictures
from grpo.report.results import results
from grpo.report.runs import LoggedRun, open_runs
from grpo.report.settings import settings
from grpo.report.timing import timing
from grpo.runtime.console import say, warn
from grpo.runtime.errors import UserError
from grpo.runtime.files import write_text

_MARK = b'<meta name="generator" content="grpo report">'
_SCRIPTS = ("charts.js", "groups.js", "tables.js")


def write_report(folders: Sequence[Path], output: Path | None = None) -> None:
    """Writes the page to `output`. By default that is report.html, in the one run's folder or else in this one."""
    runs = open_runs(folders)
    default_folder = runs[0].path if len(runs) == 1 else Path()
    output = (output or default_folder / "report.html").expanduser()
    try:
        _check_may_overwrite(output)
        # JSON can hold half of a surrogate pair, and UTF-8 cannot.
        write_text(output, [_render(runs).encode(errors="backslashreplace").decode()])
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}. Choose another --output.") from None
    for note in _damage(runs):
        warn(note)
    say(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB).")


def _check_may_overwrite(output: Path) -> None:
    if output.is_dir():
        raise UserError(f"{output} is a folder. Give --output the path of a file, such as {output / 'report.html'}.")
    if output.exists() and not _is_report_or_empty(output):
        raise UserError(f"{output} exists, and is not a report. Choose another --output.")


def _is_report_or_empty(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(500)
    return not head or _MARK in head


def _render(runs: Sequence[LoggedRun]) -> str:
    groups = collections(runs)
    sections = {
        "results": list(results(runs)),
        "curves": list(curves(runs)),
        "time": [panel for run in runs for panel in timing(run)],
        "fates": [panel for run in runs for panel in fates(run)],
        "curriculum": [panel for run in runs for panel in choices(run)],
        "groups": groups,
        "settings": list(settings(runs)),
    }
    assets = files("grpo.report") / "assets"
    scripts = [get_plotlyjs(), *((assets / name).read_text("utf-8") for name in _SCRIPTS)]
    templates = Environment(loader=PackageLoader("grpo.report", "assets"), autoescape=True, undefined=StrictUndefined)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return templates.get_template("page.html").render(
        overviews=list(map(overview, runs)),
        sections=sections,
        pictures=pictures(runs, groups),
        damage=_damage(runs),
        written=datetime.now().astimezone(),
        scripts=scripts,
        hashes=[_script_hash(script) for script in scripts],
    )


def _script_hash(script: str) -> str:
    """The hash by which the page's Content-Security-Policy lets a script run."""
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


def _damage(runs: Sequence[LoggedRun]) -> list[str]:
    """A note on each log in which reading has met a damaged line."""
    lines = (f"{run.path / log}, line {line}" for run in runs for log, line in run.damaged.items())
    return [f"{line} is damaged. The report leaves such lines out." for line in lines]
