"""Names the extra that installs a missing library."""

from importlib.util import find_spec

from grpo.runtime.errors import UserError


def install_command(extra: str) -> str:
    """With grpo installed, from wherever, pip adds only the extra's libraries."""
    return f"pip install 'grpo[{extra}]'"


def require(extra: str, *modules: str, user: str = "This") -> None:
    """With no `modules`, the one that has the extra's name."""
    if missing := [name for name in modules or [extra] if find_spec(name) is None]:
        raise UserError(f"{user} needs {' and '.join(missing)}. Run {install_command(extra)}.")
