"""Names the extra that installs a missing library."""

from importlib.util import find_spec

from grpo.runtime.errors import UserError


def install_command(extra: str) -> str:
    """The command that adds an extra's libraries. It leaves grpo as it is, wherever that came from."""
    return f"pip install 'grpo[{extra}]'"


def require(extra: str, *modules: str, user: str = "This") -> None:
    """Refuses to go on without these modules, by default the one named as the extra. `user` is what needs them."""
    missing = [name for name in modules or [extra] if find_spec(name) is None]
    if missing:
        raise UserError(f"{user} needs {' and '.join(missing)}. Run {install_command(extra)}.")
