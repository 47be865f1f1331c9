"""What counts as a change to a reward's code."""

import importlib
from functools import partial

import pytest

from grpo.rewards import format_check, tag_count
from grpo.rewards.digests import digest_of_code
from grpo.rewards.importing import find_function

FILES = {
    "reward.py": """
import importlib
from graders_here import exact

chosen = importlib.import_module("chosen" + "_here")

def score(**_):
    import late_here
    importlib.import_module("named_here")
""",
    "chosen_here.py": "",
    "named_here.py": "",
    "graders_here/__init__.py": "",
    "graders_here/exact.py": "from . import tidy\n",
    "graders_here/tidy.py": "SPACE = ' '\n",
    "graders_here/unused.py": "",
    "late_here.py": "",
}
SCRIPT = """
LIMIT = 3
STEPS = 10
calls = 0
seen = []

def helper(text):
    return len(text) > LIMIT

def reward(completions, bonus=1, **_):
    global calls
    calls += 1
    seen.append(completions)
    return [bonus * helper(text) for text in completions if text not in {"a", "b"}]
"""


def test_every_file_that_a_reward_imports_counts_and_no_other(tmp_path):
    (tmp_path / "graders_here").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    source = f"{tmp_path}/reward.py:score"
    function = find_function(source, "rewards")[0]
    noticed = []
    for name, text in FILES.items():
        before = digest_of_code(function, source)
        (tmp_path / name).write_text(text + "FIXED = True\n")
        if digest_of_code(function, source) != before:
            noticed.append(name)
    assert noticed == [name for name in FILES if "unused" not in name]
    before = digest_of_code(function, source)
    importlib.import_module("graders_here.unused")  # as another part of the program might
    assert digest_of_code(function, source) == before


def reward_of(script):
    names = {"__name__": "__main__"}
    exec(script, names)
    return names["reward"]


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("LIMIT = 3", "LIMIT = 4", True),
        ("> LIMIT", ">= LIMIT", True),
        ("bonus=1", "bonus=2", True),
        ("STEPS = 10", "STEPS = 20  # a setting\n", False),
        ("calls = 0", "calls = 5", False),
        ("seen = []", "seen = [1]", False),
    ],
)
def test_of_a_script_only_what_the_reward_refers_to_counts(old, new, counts):
    assert (digest_of_code(reward_of(SCRIPT)) != digest_of_code(reward_of(SCRIPT.replace(old, new)))) == counts


GRADER = f"""
import re

class Grader:
    LIMIT = 1
    PATTERN = re.compile("{"a" * 300}2")

    def __init__(self, bonus):
        self.bonus = bonus

    @staticmethod
    def static():
        return 3

    @classmethod
    def of_the_class(cls):
        return 4

    @property
    def computed(self):
        return 5

    def __call__(self, **_):
        return self.LIMIT, self.PATTERN, self.static(), self.of_the_class(), self.computed, self.bonus

reward = Grader(6)
"""


@pytest.mark.parametrize("number", "123456")
def test_every_part_of_an_object_counts(number):
    digests = [digest_of_code(reward_of(script)) for script in (GRADER, GRADER, GRADER.replace(number, "7"))]
    assert digests[0] == digests[1] != digests[2]


def wrapped(function):
    return lambda **arguments: function(**arguments)


def test_a_scripts_function_counts_inside_a_modules_wrapper():
    scripts = (SCRIPT, SCRIPT, SCRIPT.replace("LIMIT = 3", "LIMIT = 4"))
    digests = [digest_of_code(wrapped(reward_of(script))) for script in scripts]
    assert digests[0] == digests[1] != digests[2]


def test_a_partials_keywords_count():
    digests = [digest_of_code(partial(reward_of(SCRIPT), bonus=bonus)) for bonus in (1, 1, 2)]
    assert digests[0] == digests[1] != digests[2]


def test_a_built_in_reward_counts_by_its_arguments_and_not_by_our_code(monkeypatch):
    before = digest_of_code(format_check)
    monkeypatch.setitem(format_check.__globals__, "_with_prefixes", reward_of(SCRIPT))
    assert digest_of_code(format_check) == before
    assert digest_of_code(partial(tag_count, tags=("<a>",))) != digest_of_code(partial(tag_count, tags=("<b>",)))
