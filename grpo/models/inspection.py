"""Reads what is cheap to read of a model and can be wrong: its config, tokenizer, processor and adapter's config."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoConfig, ProcessorMixin
from transformers.utils import find_adapter_config_file

from grpo.models.adapters import (
    trained_tokens,
)
from grpo.models.architectures import is_classifier, is_language_model, is_multimodal, names_classifier, text_part
from grpo.models.base_record import read_base_record
from grpo.models.config import LoadingConfig
from grpo.models.load_errors import check_not_run_or_checkpoint, check_trust, explained
from grpo.models.quantization import (
    choose_quantization,
)
from grpo.models.source import ModelSource
from grpo.models.tokenizer import own_tokenizer, own_tokenizer_size, with_tokens
from grpo.models.vision.loading import Origin, load_processor
from grpo.runtime.errors import UserError, brief


def inspect_model(model: Any, tokenizer: Any = None, loading: LoadingConfig | None = None) -> ModelSource:
    """Reads all but the weights of a language model: a Hub id, a folder or a loaded model.

    `tokenizer`, which may be a processor, replaces the model's own.
    """
    loading = loading or LoadingConfig()
    given_processor = tokenizer if isinstance(tokenizer, ProcessorMixin) else None
    keeps_template = given_processor is None and tokenizer is not None and bool(tokenizer.chat_template)
    source = read_source(model, tokenizer, loading, _check_language_model)
    is_loaded = not isinstance(source.model, str)
    name = source.base if is_loaded else source.model
    if source.adapter and not is_loaded and text_part(source.config) and is_on_text_model(name, source.revision):
        source = source.text_model()
    if is_multimodal(source.config):
        source = _with_processor(source, name, given_processor, loading, keeps_template)
    elif text_part(source.config) and not is_loaded:  # what else it has, such as an audio encoder, has no use here
        source = source.text_model()
    for setting in ("train_vision", "processor_kwargs"):
        if getattr(loading, setting) and source.processor is None:
            raise UserError(f"loading.{setting} is for a model that sees, and this one does not: {source.why_blind}.")
    return source


class IsClassifier(UserError):
    """A sequence classifier was given where a language model is needed."""


def not_a_language_model(name: str) -> IsClassifier:
    return IsClassifier(
        f"{name} is a sequence classifier, not a causal language model. A reward model is given as a reward's "
        "classifier.model, and `grpo eval-reward` measures it."
    )


def read_source(
    model: Any, tokenizer: Any, loading: LoadingConfig, check_kind: Callable[[Any, Any, Any], None]
) -> ModelSource:
    """What every kind of model has. `check_kind` gets the loaded model or its name, its config and its adapter's."""
    trust = loading.trust_remote_code
    if isinstance(tokenizer, ProcessorMixin):
        tokenizer = tokenizer.tokenizer
    is_loaded = isinstance(model, torch.nn.Module)
    name = model.config.name_or_path if is_loaded else str(Path(model).expanduser())
    is_hub_id = not is_loaded and not Path(name).is_dir()
    if is_hub_id and str(model).startswith(("/", ".", "~")):
        raise UserError(f"model: there is no folder {model}.")
    revision = None if loading.revision == "main" else loading.revision
    if revision and not is_hub_id:
        raise UserError(f"loading.revision = {revision} is for a Hub id, and `model` is a folder or a loaded model.")

    try:
        if is_loaded:
            base = name
            config = model.config
            adapter = getattr(model, "active_peft_config", None)
        else:
            base, config, adapter = _read_configs(name, revision, trust)
        if tokenizer is None:
            tokenizer = own_tokenizer(name, revision, adapter, trust)
        record = read_base_record(name, revision) if adapter and not is_loaded else None
    except (OSError, ValueError, ImportError) as error:
        check_trust(name, error)
        how = ": there is no such folder, so it was taken for a Hub id" if is_hub_id else ""
        raise UserError(f"Cannot load the model or tokenizer {name!r}{how}. {brief(error)}") from None
    check_kind(model if is_loaded else name, config, adapter)

    rows = config.get_text_config().vocab_size
    size_as_given = len(tokenizer)
    # Some models, such as Gemma 3, come with more tokens than embeddings. Those are new only if the user added more.
    is_extended = size_as_given > rows and size_as_given > own_tokenizer_size(name, revision, adapter, trust)
    tokenizer = with_tokens(tokenizer, loading.added_tokens)
    unknown = set(range(size_as_given, len(tokenizer)))
    if is_extended:
        unknown.update(range(rows, size_as_given))
    if adapter:
        _check_adapter_knows(unknown, adapter, tokenizer)
        new_tokens = set()
    else:
        new_tokens = unknown.union(tokenizer.convert_tokens_to_ids(loading.added_tokens))

    trained_over = record.quantization if record else {}
    return ModelSource(
        model=model if is_loaded else name,
        base=base,
        config=config,
        tokenizer=tokenizer,
        adapter=adapter,
        rows=max(rows, max(new_tokens, default=0) + 1),
        new_tokens=tuple(sorted(new_tokens)),
        quantization=choose_quantization(config, loading, is_loaded, trained_over),
        revision=revision,
        base_record=record,
        train_vision=loading.train_vision,
        trust_remote_code=trust,
    )


def _check_language_model(model: Any, config: Any, adapter: Any) -> None:
    is_name = isinstance(model, str)
    if is_name:
        saves_head = "score" in (getattr(adapter, "modules_to_save", None) or [])
        classifies = names_classifier(config) or saves_head or getattr(adapter, "task_type", None) == "SEQ_CLS"
    else:
        classifies = is_classifier(model)
    if classifies:
        raise not_a_language_model(model if is_name else "The model")
    if is_name and not is_language_model(config):
        raise UserError(f"{model} is a {config.model_type} model, not a causal language model.")


def is_on_text_model(adapter: str, revision: str | None) -> bool:
    """Whether a saved adapter's tensors are named for the text model alone, and not for the whole multimodal one."""
    with explained(f"the adapter {adapter}"):
        names = peft.load_peft_weights(adapter, "cpu", revision=revision)
    return any(re.match(r"base_model\.model\.model\.(layers|embed_tokens)\.", name) for name in names)


def _with_processor(
    source: ModelSource, name: str, given: Any, loading: LoadingConfig, keeps_template: bool
) -> ModelSource:
    """The source with its processor. A model whose processor does not load still trains on text."""
    try:
        processor = load_processor(
            given=given,
            own=Origin(name, source.revision),
            base=Origin(source.base, source.base_revision),
            config=source.config,
            tokenizer=source.tokenizer,
            loading=loading,
        )
    except UserError:
        raise
    except Exception as error:  # transformers raises many kinds, above all where a library is missing
        return replace(source, why_blind=f"its processor does not load ({brief(error)})")
    if processor.wrapped.chat_template and not keeps_template:
        source.tokenizer.chat_template = processor.wrapped.chat_template
    return replace(source, processor=processor, reads_images=True)


def _read_configs(name: str, revision: str | None, trust: bool) -> tuple[str, Any, Any]:
    """The base's name, the base's config, and the adapter's config or None, for a folder or a Hub id."""
    check_not_run_or_checkpoint(name)
    if not find_adapter_config_file(name, revision=revision):
        return name, AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trust), None
    adapter = peft.PeftConfig.from_pretrained(name, revision=revision)
    base = adapter.base_model_name_or_path
    try:
        return base, AutoConfig.from_pretrained(base, revision=adapter.revision, trust_remote_code=trust), adapter
    except OSError as error:
        raise UserError(
            f"Cannot load {base!r}, the base of the adapter {name} (a folder is looked for from {Path.cwd()}). If it "
            f"is elsewhere, set base_model_name_or_path in the adapter's adapter_config.json. {brief(error)}"
        ) from None


def _check_adapter_knows(tokens: set[int], adapter: Any, tokenizer: Any) -> None:
    """Refuses tokens that the base has no embedding for, unless the adapter has one."""
    untrained = tokens - trained_tokens(adapter)
    if untrained:
        raise UserError(
            f"The token {tokenizer.convert_ids_to_tokens(min(untrained))!r} is new, and the adapter in `model` has no "
            "embedding for it. Merge that adapter with `grpo export`, and train a new one."
        )
