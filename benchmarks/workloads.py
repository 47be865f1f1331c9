"""What both trainers are asked to do. Nothing here favours either."""

import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, load_dataset

from grpo.records import Sample

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS_PER_STEP = 4
GROUP_SIZE = 8


@dataclass(frozen=True)
class Workload:
    """Rows are used in order, so that both trainers see the same prompts at each step."""

    rows: list[dict[str, Any]]
    reward: Callable[..., Any]
    new_tokens: int
    steps: int
    learning_rate: float = 1e-6
    seed: int = 0
    prompts_per_step: int = PROMPTS_PER_STEP
    group_size: int = GROUP_SIZE
    model: str = MODEL
    callback: Any = None

    @property
    def callbacks(self) -> list[Any]:
        return [self.callback] if self.callback else []


def checksum(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Differs within every group, so that no trainer can skip a group as flat."""
    return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]


def random_group(vocabulary: int, prompt_tokens: int, new_tokens: int, size: int) -> list[Sample]:
    """Responses to one prompt, for a training pass alone."""
    generator = np.random.default_rng(0)
    prompt = generator.integers(vocabulary, size=prompt_tokens, dtype=np.int32)
    answers = generator.integers(vocabulary, size=(size, new_tokens), dtype=np.int32)
    is_response = np.arange(prompt_tokens + new_tokens) >= prompt_tokens
    return [Sample(np.concatenate([prompt, ids]), is_response) for ids in answers]


def gsm8k_problems() -> Dataset:
    if folder := os.environ.get("GSM8K"):
        return Dataset.from_json(str(Path(folder) / "train.jsonl"))
    return load_dataset("openai/gsm8k", "main", split="train")


def gsm8k(problems: Dataset, shots: int, new_tokens: int, steps: int) -> Workload:
    """The first `shots` problems lead every prompt as solved turns; the questions start at the ninth."""
    lead = [
        {"role": role, "content": problems[index][column]}
        for index in range(shots)
        for role, column in (("user", "question"), ("assistant", "answer"))
    ]
    questions = problems[8 : 8 + steps * PROMPTS_PER_STEP]["question"]
    rows = [{"prompt": [*lead, {"role": "user", "content": question}]} for question in questions]
    return Workload(rows, checksum, new_tokens, steps)
