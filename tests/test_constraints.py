"""The pinned sets against `pyproject.toml`. That the GPU's set resolves takes an index: see `make check-gpu-set`."""

import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.runs import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def requirements(lines):
    """Those of these lines, with grpo's own extras spelled out."""
    for requirement in map(Requirement, lines):
        if requirement.name != "grpo":
            yield requirement
            continue
        for extra in requirement.extras:
            yield from requirements(PROJECT["optional-dependencies"][extra])


def pins(file):
    lines = [line.split("==") for line in (ROOT / file).read_text().splitlines() if not line.startswith("#")]
    return {canonicalize_name(name): version for name, version in lines}


@pytest.mark.parametrize(("file", "extras"), [("constraints.txt", "dev,bench"), ("constraints-gpu.txt", "dev,vllm")])
def test_every_requirement_is_pinned_to_a_version_that_it_allows(file, extras):
    pinned = pins(file)
    for requirement in requirements([*PROJECT["dependencies"], f"grpo[{extras}]"]):
        assert pinned[canonicalize_name(requirement.name)] in requirement.specifier, requirement


def test_the_sets_differ_only_where_vllm_forces_it():
    """Otherwise constraints.txt has changed, and `make gpu-set` is due."""
    cpu = pins("constraints.txt")
    gpu = pins("constraints-gpu.txt")
    assert {name for name in cpu.keys() & gpu.keys() if cpu[name] != gpu[name]} <= {"numpy", "torch"}
