"""The recipes and launch files, for whoever has no checkout."""

import shutil
from importlib.metadata import distribution
from pathlib import Path

from grpo.runtime.console import say
from grpo.runtime.errors import UserError, brief

_FOLDERS = ("recipes", "launch")


def copy_recipes(folder: Path) -> None:
    """Copies `recipes/` and `launch/` into a folder, and overwrites nothing there."""
    home = _home()
    sources = [path for name in _FOLDERS for path in (home / name).rglob("*.*") if path.suffix != ".pyc"]
    for source in sorted(sources):
        target = folder / source.relative_to(home)
        try:
            if not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source, target)
            elif target.read_bytes() != source.read_bytes():
                say(f"Kept your {target}, which differs from {source}.")
        except OSError as error:
            raise UserError(f"Cannot write {target}. {brief(error)}") from None
    say(f"The files are in {' and '.join(str(folder / name) for name in _FOLDERS)}.")


def _home() -> Path:
    """The folder that holds them: the checkout, or the environment's share/grpo, where a wheel puts them."""
    checkout = Path(__file__).parents[2]
    if (checkout / "recipes/grpo.py").exists():
        return checkout
    script = next(file for file in distribution("grpo").files or () if file.match("share/grpo/recipes/grpo.py"))
    return Path(script.locate()).resolve().parents[1]
