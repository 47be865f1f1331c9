"""The examples in the README and the manual."""

import re
import shlex

from tests.runs import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
PIPELINE = ROOT / "docs/pipeline.md"


def blocks_of(page, language):
    """The text of each code block in that language."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def blocks(language):
    """Each code block as (page, text), but for the tutorials', which build on each other and have their own tests."""
    return [
        (page.name, text) for page in PAGES if page not in (TUTORIAL, PIPELINE) for text in blocks_of(page, language)
    ]


def commands():
    """The words of each line that calls grpo, with or without a launcher."""
    lines = [line for _, text in blocks("bash") for line in text.replace("\\\n", " ").splitlines()]
    split = [shlex.split(line, comments=True) for line in lines]
    return [words for words in split if words[0] in ("grpo", "accelerate", "sbatch") and "--help" not in words]


def grpo_arguments(words):
    """What `grpo` would be given for the same job."""
    for start, word in enumerate(words, 1):
        if word == "grpo":
            return words[start:]
        if word in ("recipes/grpo.py", "launch/slurm.sh"):
            return ["train", *words[start:]]
    raise AssertionError(words)
