"""`grpo report`: writes one HTML page about runs or evaluations."""

import argparse
from collections.abc import Sequence
from pathlib import Path


def report(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("grpo report", description="Writes one HTML page, which works offline.")
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="the output_dir of a run or an evaluation, finished or not"
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="default: report.html in RUN, or with several in the working folder"
    )
    arguments = parser.parse_intermixed_args(argv)

    from grpo.report.page import write_report

    write_report(arguments.runs, arguments.output)
