"""Reads all but the weights of a sequence classifier, or of a model that is to become one under a new head."""

import copy
from dataclasses import replace
from typing import Any

from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

from grpo.models.architectures import CLASSIFIER_SUFFIX, is_classifier, names_classifier
from grpo.models.base_record import find_file
from grpo.models.classifier_adapters import saved_labels
from grpo.models.config import LoadingConfig
from grpo.models.inspection import IsClassifier, inspect_model, read_source
from grpo.models.source import ModelSource
from grpo.models.stops import eos_ids
from grpo.runtime.errors import UserError


def inspect_any_model(model: Any, tokenizer: Any = None, loading: LoadingConfig | None = None) -> ModelSource:
    """A language model or a sequence classifier, as what it is."""
    try:
        return inspect_model(model, tokenizer, loading)
    except IsClassifier:
        return inspect_as_classifier(model, tokenizer, loading)


def inspect_as_classifier(model: Any, tokenizer: Any = None, loading: LoadingConfig | None = None) -> ModelSource:
    """The source that loads what `AutoModelForSequenceClassification` does, under its adapter if it is one.

    A model without a head gets a new one with one label. The result's config and tokenizer have one pad id.
    """
    loading = loading or LoadingConfig()
    if loading.train_vision or loading.processor_kwargs:
        raise UserError("loading.train_vision and loading.processor_kwargs do not apply: a reward model reads text.")
    source = read_source(model, tokenizer, loading, _check_has_class)
    config = copy.deepcopy(source.config)
    is_saved_adapter = bool(source.adapter) and isinstance(source.model, str)
    labels = saved_labels(source) if is_saved_adapter else None
    if labels is None and (names_classifier(config) or not isinstance(source.model, str)):
        labels = config.num_labels
    config.num_labels = labels or 1
    if not names_classifier(config):
        config.architectures = [CLASSIFIER_SUFFIX]  # which chooses the auto class. Loading gives the whole name.
    source = replace(
        source,
        config=config,
        is_classifier=True,
        has_new_head=labels is None,
        why_blind="it is a reward model, which reads text",
    )
    has_own_tokenizer = is_saved_adapter and bool(find_file(source.model, "tokenizer_config.json", source.revision))
    return _with_pad(source, tokenizer_decides=has_own_tokenizer and not source.has_new_head)


def check_trainable(source: ModelSource) -> None:
    """Refuses to train a classifier of several labels, or an encoder-decoder."""
    name = source.model if isinstance(source.model, str) else "The model"
    if source.config.is_encoder_decoder:
        raise UserError(f"{name} is an encoder-decoder. A reward model is trained from a decoder or an encoder.")
    if source.config.num_labels != 1:
        raise UserError(f"{name} has {source.config.num_labels} labels, and a reward model is trained on one score.")


def _check_has_class(model: Any, config: Any, _adapter: Any) -> None:
    if not isinstance(model, str):
        if not is_classifier(model):
            raise UserError("A loaded model must come from AutoModelForSequenceClassification, with num_labels=1.")
        return
    own_code = getattr(config, "auto_map", None) or {}
    is_known = type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if not is_known and "AutoModelForSequenceClassification" not in own_code:
        raise UserError(
            f"{model} is a {config.model_type} model, of which transformers has no sequence classifier. "
            "Make the reward model from another, such as Qwen3 or Llama: it need not be of the policy's kind."
        )


def _with_pad(source: ModelSource, tokenizer_decides: bool) -> ModelSource:
    """The source with one pad id in its config and its tokenizer. A decoder is read at its last other token.

    A trained adapter has no config, so the pad id that it was trained with is its tokenizer's.
    """
    config = source.config.get_text_config()
    tokenizer = source.tokenizer
    own = getattr(config, "pad_token_id", None)
    if tokenizer_decides and tokenizer.pad_token_id is not None:
        pad = tokenizer.pad_token_id
    elif own in tokenizer.added_tokens_decoder:
        pad = own
    else:
        pad = _new_pad(tokenizer, config)
    config.pad_token_id = pad
    if pad != tokenizer.pad_token_id:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad)
    return replace(source, tokenizer=tokenizer)


def _new_pad(tokenizer: Any, config: Any) -> int | None:
    """Where there is one, a special token that ends no text. Scores are then the same with that pad id as with none."""
    ends = [*eos_ids(tokenizer), *eos_ids(config)]
    candidates = [tokenizer.pad_token_id, tokenizer.unk_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id]
    known = [token for token in candidates if token is not None and token < config.vocab_size]
    return min(known, key=lambda token: token in ends, default=None)
