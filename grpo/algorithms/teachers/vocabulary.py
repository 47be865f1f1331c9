"""Whether a teacher reads the student's ids as the same tokens. Their numbers of spare embeddings may differ."""

from collections.abc import Awaitable, Callable
from typing import Any

from grpo.models.source import ModelSource
from grpo.runtime.errors import UserError

Decode = Callable[[list[int]], Awaitable[str]]

_IDS_PER_REQUEST = 2048


def token_count(model: ModelSource) -> int:
    """One past the highest id that has both a token and an embedding."""
    return min(max(model.tokenizer.get_vocab().values()) + 1, model.rows)


def check_same_tokens(student: ModelSource, teacher: ModelSource) -> None:
    """The teacher may have added tokens of its own, which the student never writes."""
    ours = _tokens_by_id(student)
    theirs = _tokens_by_id(teacher)
    only_added = teacher.tokenizer.added_tokens_decoder.keys() - ours.keys()
    for token_id in sorted((ours.keys() | theirs.keys()) - only_added):
        if ours.get(token_id) != theirs.get(token_id):
            raise _another_vocabulary(token_id, ours.get(token_id), theirs.get(token_id))


async def check_same_decoding(student: ModelSource, decode: Decode) -> None:
    """For a teacher that shows its vocabulary only by turning ids into text."""
    ids = sorted(_tokens_by_id(student))
    for start in range(0, len(ids), _IDS_PER_REQUEST):
        chunk = ids[start : start + _IDS_PER_REQUEST]
        if await _agree(student.tokenizer, decode, chunk):
            continue
        while len(chunk) > 1:
            half = len(chunk) // 2
            chunk = chunk[half:] if await _agree(student.tokenizer, decode, chunk[:half]) else chunk[:half]
        raise _another_vocabulary(chunk[0], student.tokenizer.decode(chunk), await decode(chunk))


async def _agree(tokenizer: Any, decode: Decode, ids: list[int]) -> bool:
    """Spaces are left out, since a tokenizer's settings may tidy them away."""
    theirs = await decode(ids)
    return bool(theirs.replace(" ", "") == tokenizer.decode(ids).replace(" ", ""))


def _tokens_by_id(model: ModelSource) -> dict[int, str]:
    """Those that have an embedding."""
    return {token_id: token for token, token_id in model.tokenizer.get_vocab().items() if token_id < model.rows}


def _another_vocabulary(token_id: int, ours: str | None, theirs: str | None) -> UserError:
    return UserError(
        f"loss.teacher has another vocabulary than the student: id {token_id} is {_shown(ours)} for the student, and "
        f"{_shown(theirs)} for the teacher. It scores the student's own ids, so it needs the same tokenizer, with any "
        "tokens that were added to it."
    )


def _shown(token: str | None) -> str:
    return repr(token) if token else "no token"
