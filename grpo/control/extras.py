"""The libraries that the `control` extra installs."""

from importlib.util import find_spec

from grpo.runtime.errors import UserError


def require(*modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise UserError(f"This needs {' and '.join(missing)}. Run pip install '.[control]' in grpo's folder.")
