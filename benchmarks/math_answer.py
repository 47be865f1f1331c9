"""How often `math_answer` pays for a data set's own answers, for another row's answer, and for the question."""

import argparse
import json
import time
from pathlib import Path

from grpo.rewards import math_answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="MATH-500's test.jsonl, or another with problem, solution and answer")
    rows = [json.loads(line) for line in parser.parse_args().data.read_text().splitlines()]
    following = [*rows[1:], rows[0]]
    pairs = [(row, other) for row, other in zip(rows, following, strict=True) if row["answer"] != other["answer"]]
    report("its answer after Answer:", [(row, f"Some working.\nAnswer: {row['answer']}") for row in rows])
    report("its answer in a box", [(row, rf"\boxed{{{row['answer']}}}") for row in rows])
    report("its solution", [(row, row["solution"]) for row in rows])
    report("the next row's answer", [(row, f"Answer: {other['answer']}") for row, other in pairs])
    report("the question", [(row, row["problem"]) for row in rows])


def report(label: str, cases: list[tuple[dict[str, str], str]]) -> None:
    began = time.perf_counter()
    rewards = math_answer(
        completions=[response for _, response in cases],
        answer=[row["answer"] for row, _ in cases],
        prompts=[row["problem"] for row, _ in cases],
    )
    print(f"{label:26}{rewards.count(1):4} of {len(cases)} paid, in {time.perf_counter() - began:.1f} s", flush=True)


if __name__ == "__main__":
    main()
