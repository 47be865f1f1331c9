"""Writes the rows of a reasoning-gym task, and scores answers to them. reasoning_gym.yaml trains on the rows."""

import argparse
import ast
import json
from fractions import Fraction
from functools import cache
from pathlib import Path

import numpy as np
import reasoning_gym
import yaml
from reasoning_gym.utils import extract_answer


@cache
def create_dataset(settings: str) -> reasoning_gym.dataset.ProceduralDataset:
    return reasoning_gym.create_dataset(**json.loads(settings))


class Scalars(ast.NodeTransformer):
    """Reads the calls by which a repr spells a fraction or one of NumPy's scalars. A row can run nothing else."""

    def visit_Call(self, node: ast.Call) -> ast.Constant:
        name = ast.unparse(node.func)
        kind = Fraction if name == "Fraction" else np.sctypeDict[name.removeprefix("np.")]
        return ast.Constant(kind(*map(ast.literal_eval, node.args)))


def read_entry(text: str) -> dict:
    """An entry from its repr. JSON would change its tuples and keys, and some tasks never make the same entry again."""
    return ast.literal_eval(Scalars().visit(ast.parse(text, mode="eval")))


def score_answer(completions: list, settings: list[str], entry: list[str]) -> list[float]:
    """The task's own score for what is in the last <answer> tags, or else for the whole response."""
    dataset = create_dataset(settings[0])  # a call gets the responses to one row
    texts = [one if isinstance(one, str) else one[-1]["content"] for one in completions]
    return [dataset.score_answer(extract_answer(text) or text.strip(), read_entry(entry[0])) for text in texts]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", help="a name that create_dataset takes, such as chain_sum")
    parser.add_argument("options", nargs="?", type=yaml.safe_load, default={}, help="such as '{size: 500, seed: 1}'")
    parser.add_argument("--output", type=Path, default="reasoning_gym.jsonl")
    args = parser.parse_args()
    try:
        settings = json.dumps({"name": args.task, "size": 2000, "seed": 0, **args.options})
        entries = create_dataset(settings)
    except (AssertionError, TypeError, ValueError) as error:
        parser.error(str(error))
    rows = [{"prompt": entry["question"], "settings": settings, "entry": repr(entry)} for entry in entries]
    args.output.write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(f"Wrote {len(rows)} rows to {args.output}.")
