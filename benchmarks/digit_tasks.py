"""Two tasks with 16 levels, and a tiny Llama that has learned the low ones, so that a GRPO run takes seconds."""

import random
import string
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

LEVELS = range(1, 17)
WARM_START_STEPS = 600
WARM_START_DECAY = 0.55  # each level is this much rarer than the one before
_LETTERS = string.ascii_letters[:48]
_CODE = dict(zip(_LETTERS, random.Random(0).choices(string.digits, k=len(_LETTERS)), strict=True))
_SYMBOLS = [*string.digits, "<", "=", "</s>", "<pad>", *_LETTERS]


def sort(level: int, generator: random.Random) -> tuple[str, str]:
    """Digits to put in order. Each level has one more."""
    digits = "".join(generator.choices(string.digits, k=level + 2))
    return digits, "".join(sorted(digits))


def decode(level: int, generator: random.Random) -> tuple[str, str]:
    """Eight letters, each of which stands for a digit. Each level brings in three more letters."""
    letters = "".join(generator.choices(_LETTERS[: 3 * level], k=8))
    return letters, "".join(_CODE[letter] for letter in letters)


TASKS = {"sort": sort, "decode": decode}


def make_row(task: str, level: int, generator: random.Random) -> dict:
    question, answer = TASKS[task](level, generator)
    return {"prompt": f"<{question}=", "answer": answer, "level": level}


def make_rows(task: str, count: int) -> list[dict]:
    """Different prompts, whose levels take turns. A longer list starts with a shorter one."""
    generator = random.Random(0)
    rows: dict[str, dict] = {}
    while len(rows) < count:
        row = make_row(task, LEVELS[len(rows) % len(LEVELS)], generator)
        rows[row["prompt"]] = row
    return list(rows.values())


def is_right(completions: list[str], answer: list[str], **_: object) -> list[float]:
    return [float(completion == wanted) for completion, wanted in zip(completions, answer, strict=True)]


def make_tokenizer() -> PreTrainedTokenizerFast:
    core = Tokenizer(models.WordLevel({symbol: index for index, symbol in enumerate(_SYMBOLS)}))
    core.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", pad_token="<pad>")


def encode(rows: list[dict], tokenizer: PreTrainedTokenizerFast) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids of each prompt with its right answer, and the labels of the answer and its stop token."""
    texts = [row["prompt"] + row["answer"] + "</s>" for row in rows]
    ids = tokenizer(texts, padding=True, return_tensors="pt").input_ids
    labels = ids.masked_fill(ids == tokenizer.pad_token_id, -100)
    for own, row in zip(labels, rows, strict=True):
        own[: len(row["prompt"])] = -100
    return ids, labels


@torch.no_grad()
def accuracy(model: LlamaForCausalLM, ids: torch.Tensor, labels: torch.Tensor) -> float:
    """The chance that a sampled response is right. A prompt has one right response, so this needs no sampling."""
    logits = model(input_ids=ids, use_cache=False).logits[:, :-1]
    losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels[:, 1:], reduction="none")
    return losses.sum(1).neg().exp().mean().item()


def warm_start(task: str, folder: Path) -> None:
    """Trains a new model on the right answers, mostly of low levels, and saves it."""
    tokenizer = make_tokenizer()
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(_SYMBOLS),
        hidden_size=48,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=3,
        max_position_embeddings=64,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, WARM_START_STEPS)
    generator = random.Random(1)
    for _ in range(WARM_START_STEPS):
        levels = generator.choices(LEVELS, [WARM_START_DECAY**level for level in LEVELS], k=32)
        rows = [make_row(task, level, generator) for level in levels]
        ids, labels = encode(rows, tokenizer)
        model(input_ids=ids, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
