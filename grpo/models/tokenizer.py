"""Loads a model's tokenizer, and adds tokens to it."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AddedToken, AutoTokenizer

from grpo.models.base_record import find_file
from grpo.models.load_errors import check_trust
from grpo.models.special_tokens import LISTED_TAGS, special_tokens
from grpo.runtime.errors import UserError, brief


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    try:
        return _read_tokenizer(str(Path(name).expanduser()), revision=None, trust=trust_remote_code)
    except (OSError, ValueError) as error:
        check_trust(name, error)
        raise UserError(f"Cannot load the tokenizer {name!r}. {brief(error)}") from None


def own_tokenizer(name: str, revision: str | None, adapter: Any, trust: bool) -> Any:
    """The tokenizer that a model comes with. An adapter that has none takes its base's."""
    if adapter and not find_file(name, "tokenizer_config.json", revision):
        name = adapter.base_model_name_or_path
        revision = adapter.revision
    return _read_tokenizer(name, revision, trust)


def own_tokenizer_size(name: str, revision: str | None, adapter: Any, trust: bool) -> int:
    """How many tokens the model's own tokenizer has; 0 if there is none to load."""
    if name:
        with suppress(OSError, ValueError):
            return len(own_tokenizer(name, revision, adapter, trust))
    return 0


def with_tokens(tokenizer: Any, tokens: Sequence[str]) -> Any:
    """The tokenizer, or a copy of it with these tokens added.

    Rewards must see them, so new ones are not special, and those that are special already are listed as tags.
    """
    special = set(special_tokens(tokenizer).values()).intersection(tokens)
    if special:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.init_kwargs[LISTED_TAGS] = sorted(special.union(tokenizer.init_kwargs.get(LISTED_TAGS, ())))
    missing = [token for token in tokens if token not in tokenizer.get_added_vocab()]
    if missing:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.add_tokens([AddedToken(token, normalized=False) for token in missing])
    return tokenizer


def _read_tokenizer(name: str, revision: str | None, trust: bool) -> Any:
    """Where vLLM has installed `mistral-common`, transformers would prefer that, which has no chat template."""
    has_both_formats = all(find_file(name, file, revision) for file in ("tekken.json", "tokenizer.json"))
    options = {"mistral_format": False} if has_both_formats else {}
    return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trust, **options)
