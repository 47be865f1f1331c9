"""Records the code that a run was started from, as rsl_rl does."""

import subprocess
from pathlib import Path

from grpo.runtime.console import warn
from grpo.runtime.files import write_text
from grpo.runtime.secrets import masked_diff

_SECTIONS = {
    "commit": ["rev-parse", "HEAD"],
    "status": ["status"],
    "diff": ["diff", "--no-ext-diff", "--no-textconv", "--no-color", "HEAD"],
}


def log_git_state(path: Path, log_dir: Path) -> None:
    """Writes the commit and the changes of the repository around `path` to `git/NAME.diff`, unless that is there."""
    folder = path if path.is_dir() else path.parent
    try:
        root = _git(folder, ["rev-parse", "--show-toplevel"]).strip()
        sections = [f"--- git {name} ---\n{_git(folder, words)}\n" for name, words in _SECTIONS.items()]
    except (OSError, subprocess.CalledProcessError):
        warn(f"git finds no commit around {path}, so the state of that code is not logged.")
        return
    target = log_dir / "git" / f"{Path(root).name}.diff"
    if not target.exists():
        write_text(target, map(masked_diff, sections))


def _git(folder: Path, words: list[str]) -> str:
    command = ["git", "--no-optional-locks", "-C", str(folder), *words]
    return subprocess.run(command, capture_output=True, check=True).stdout.decode(errors="replace")
