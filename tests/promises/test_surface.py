"""A program written against a release keeps working."""

from typing import Literal

import pytest
from pydantic import Field, create_model

from grpo import GRPOConfig, Learner
from grpo.runtime.config import Section
from tests.promises import surface
from tests.runs import make_trainer


def test_nothing_public_is_removed_or_changed_and_all_of_it_is_recorded():
    recorded = surface.recorded()
    present = surface.present()
    assert list(surface.breaks(recorded, present)) == []
    added = [name for name in present if present[name] != recorded.get(name)]
    assert added == [], "To promise these too, run: python -m tests.promises.surface"


def test_a_trainer_has_its_documented_attributes(tiny_model, tmp_path):
    documented = {"model", "processing_class", "accelerator", "hub_model_id", "args", "state"}
    assert documented <= set(dir(make_trainer(tiny_model, tmp_path)))


def test_a_learner_has_its_documented_attributes(tiny_model):
    assert {"model", "tokenizer", "steps", "rank"} <= set(dir(Learner(tiny_model, GRPOConfig(precision="fp32"))))


def is_compatible(old, new):
    return not list(surface.breaks(*(dict(surface.described("name", one)) for one in (old, new))))


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        (lambda a, b=1, c=2, *, d=3: 0, True),
        (lambda a=0, b=1: 0, True),
        (lambda a: 0, False),
        (lambda a, b: 0, False),
        (lambda a, b=2: 0, False),
        (lambda x, b=1: 0, False),
        (lambda a, c=2, b=1: 0, False),
        (lambda a, *, b=1: 0, False),
        (lambda a, /, b=1: 0, False),
        (lambda a, b=1, *, c: 0, False),
    ],
)
def test_which_signatures_count_as_a_break(new, compatible):
    assert is_compatible(lambda a, b=1: 0, new) == compatible


@pytest.mark.parametrize(
    ("edit", "compatible"),
    [
        ({"new": (int, 0), "kind": (Literal["a", "b", "c"], "a"), "size": (float | None, Field(2, ge=0))}, True),
        ({"new": (int, ...)}, False),
        ({"kind": None}, False),
        ({"kind": (Literal["a"], "a")}, False),
        ({"kind": (Literal["a", "b"], "b")}, False),
        ({"size": (int, Field(2, ge=2))}, False),
        ({"size": (int, Field(2, ge=1, le=9))}, False),
    ],
)
def test_which_settings_count_as_a_break(edit, compatible):
    fields = {"kind": (Literal["a", "b"], "a"), "size": (int, Field(2, ge=1))}
    edited = {key: field for key, field in (fields | edit).items() if field}
    assert is_compatible(*(create_model("Config", __base__=Section, **one) for one in (fields, edited))) == compatible
