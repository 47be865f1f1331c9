"""The time, memory and size of `grpo report` on a made-up run of 10,000 steps: python -m benchmarks.report"""

import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.report.long_run import write_long_run


def main() -> None:
    print("| Groups x tokens | Rollouts | Seconds | Peak memory so far | Page |\n| --- | --- | --- | --- | --- |")
    for groups, tokens in ((4, 16), (8, 256), (16, 2048)):
        with TemporaryDirectory() as scratch:
            write_long_run(folder := Path(scratch), groups, tokens)
            began = time.perf_counter()
            subprocess.run([sys.executable, "-m", "grpo", "report", folder], check=True, stdout=subprocess.DEVNULL)
            seconds = time.perf_counter() - began
            peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            logs = sum(path.stat().st_size for path in folder.glob("rollouts/*"))
            page = (folder / "report.html").stat().st_size
        print(
            f"| {groups} x {tokens} | {logs / 1e9:.1f} GB | {seconds:.1f} | {peak / 1e6:.0f} MB | {page / 1e6:.1f} MB |"
        )


if __name__ == "__main__":
    main()
