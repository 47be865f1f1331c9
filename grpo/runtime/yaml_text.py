"""Parses a user's YAML within limits, and writes YAML that parses to the same values."""

import re
from itertools import islice
from typing import Any

import yaml

from grpo.runtime.errors import UserError

MAX_CHARACTERS = 1_000_000
MAX_VALUES = 100_000
MAX_DEPTH = 100

_TOO_MANY = f"holds more than the {MAX_VALUES:,} values that a config may have"
_TOO_LONG = f"is longer than the {MAX_CHARACTERS:,} characters that a config may have"
_TOO_DEEP = f"is nested deeper than the {MAX_DEPTH} levels that a config may have"


class _PastLimit(Exception):
    """The text is past one of the limits, which the message names."""


class _Loader(yaml.SafeLoader):
    """A safe loader that stops at the limits, and reads numbers as people mean them."""

    _nodes = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        self._nodes += 1
        if self._nodes > MAX_VALUES:
            raise _PastLimit(_TOO_MANY)
        return super().compose_node(parent, index)

    def construct_document(self, node: yaml.Node) -> Any:
        """Measures the document as if written out, and then builds it. With aliases, a few lines can be any size."""
        level = [node]
        values = 0
        characters = 0
        for _ in range(MAX_DEPTH + 1):
            values += len(level)
            if values > MAX_VALUES:
                raise _PastLimit(_TOO_MANY)
            characters += sum(len(one.value) for one in level if isinstance(one, yaml.ScalarNode))
            if characters > MAX_CHARACTERS:
                raise _PastLimit(f"with its aliases written out {_TOO_LONG}")
            children = (child for one in level for child in _children(one))
            level = list(islice(children, MAX_VALUES))
            if not level:
                return super().construct_document(node)
        raise _PastLimit(_TOO_DEEP)

    def construct_yaml_int(self, node: yaml.ScalarNode) -> int:
        """Reads 0100 as 100, where YAML 1.1 takes it for 64."""
        return int(node.value) if node.value.lstrip("+-").isdecimal() else super().construct_yaml_int(node)


class _Dumper(yaml.SafeDumper):
    """A dumper that quotes text such as "1e-3", which `_Loader` would take for a number."""


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)
# YAML 1.1 takes 1e-3 for text.
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
    )


def dump_yaml(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def parse_yaml(text: str, name: object) -> Any:
    """The values in a user's YAML. `name` is the file or the flag, for messages."""
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"{name} {_TOO_LONG}.")
    try:
        return yaml.load(text, _Loader)
    except _PastLimit as limit:
        raise UserError(f"{name} {limit}.") from None
    except RecursionError:
        raise UserError(f"{name} {_TOO_DEEP}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        last_two_lines = "".join(text.splitlines()[max(line - 2, 0) : line])
        hint = ""
        if re.search("[\t\xa0]", last_two_lines):
            hint = " Replace tabs and no-break spaces there with plain spaces."
        elif str(error.problem).startswith("expected ',' or"):
            hint = ' Inside {} or [], put a text with ? or brackets in "quotes".'
        raise UserError(f"{name}, line {line}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:  # the last three from a value's tag
        raise UserError(f"{name} cannot be read as YAML: {' '.join(str(error).split()):.200}") from None


def _children(node: yaml.Node) -> list[yaml.Node]:
    """The nodes directly inside a node. Refuses a key that is set twice, of which PyYAML would keep the last."""
    if not isinstance(node, yaml.MappingNode):
        return node.value if isinstance(node, yaml.SequenceNode) else []
    seen = set()
    for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
        if key.value in seen:
            raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
        seen.add(key.value)
    return [part for pair in node.value for part in pair]
