"""Loads a model or an adapter for training. What is cheap and can be wrong is read first."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file, find_adapter_config_file

from grpo.models.config import LoadingConfig, LoraConfig
from grpo.models.hardware import Precision
from grpo.runtime.errors import UserError, brief


@dataclass(frozen=True)
class ModelSource:
    """All that is known of a model before its weights are read."""

    model: Any  # a Hub id, a folder or a loaded model
    base: str  # where the base weights are, which for an adapter is elsewhere
    config: Any
    tokenizer: Any
    adapter: Any  # the PEFT config, if `model` is an adapter

    @property
    def context_length(self) -> int | None:
        return context_length(self.config)

    @property
    def is_part_of_checkpoint(self) -> bool:
        """As with a vision-language checkpoint of which transformers loads the text model alone."""
        if not isinstance(self.model, str) or self.config.get_text_config() is self.config:
            return False
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)].__name__ not in (self.config.architectures or [])


def context_length(config: Any) -> int | None:
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if length and length > 0 else None


def inspect_model(model: Any, tokenizer: Any = None, loading: LoadingConfig | None = None) -> ModelSource:
    loaded = isinstance(model, torch.nn.Module)
    name = model.config.name_or_path if loaded else str(Path(model).expanduser())
    if not loaded and str(model).startswith(("/", ".", "~")) and not Path(name).is_dir():
        raise UserError(f"model: there is no folder {model}.")
    try:
        if loaded:
            base, config, adapter = name, model.config, getattr(model, "active_peft_config", None)
        else:
            adapter = peft.PeftConfig.from_pretrained(name) if find_adapter_config_file(name) else None
            base = adapter.base_model_name_or_path if adapter else name
            config = AutoConfig.from_pretrained(base, trust_remote_code=False)
        if tokenizer is None:
            has_own = base == name or cached_file(
                name, "tokenizer_config.json", _raise_exceptions_for_missing_entries=False
            )
            tokenizer = AutoTokenizer.from_pretrained(name if has_own else base, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the model or tokenizer {name!r}. {brief(error)}") from None
    if not loaded and (config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING):
        raise UserError(f"{name} is a {config.model_type} model, not a causal language model.")
    return ModelSource(model if loaded else name, base, config, tokenizer, adapter)


def load_tokenizer(name: str) -> Any:
    try:
        return AutoTokenizer.from_pretrained(str(Path(name).expanduser()), trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the tokenizer {name!r}. {brief(error)}") from None


def new_adapter(source: ModelSource, lora: LoraConfig, peft_config: Any) -> Any:
    """The PEFT config of the adapter to add, if any."""
    if peft_config is not None and (lora.rank or source.adapter):
        raise UserError("peft_config adds an adapter, so lora.rank must be 0 and the model not an adapter already.")
    if source.adapter and lora.rank not in (0, getattr(source.adapter, "r", None)):
        raise UserError(f"lora.rank = {lora.rank} is not the rank of the adapter in `model`. Leave it out.")
    if source.adapter or not lora.rank:
        return peft_config
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        target_modules="all-linear" if lora.target_modules in ([], ["all-linear"]) else lora.target_modules,
    )


def load_model(source: ModelSource, adapter: Any, precision: Precision, needs_masters: bool = True) -> Any:
    """Trained weights are fp32, since small updates vanish in bf16. A frozen base needs no such copy.

    Nor does a rank that will be sent its share of the leader's.
    """
    frozen_in_bf16 = precision == "bf16" and (adapter or source.adapter or not needs_masters)
    model = source.model
    try:
        if isinstance(model, str):
            dtype = torch.bfloat16 if frozen_in_bf16 else torch.float32
            model = AutoModelForCausalLM.from_pretrained(source.base, dtype=dtype, trust_remote_code=False)
            if source.adapter:
                model = peft.PeftModel.from_pretrained(model, source.model, is_trainable=True)
        if adapter:
            model = peft.get_peft_model(model, adapter)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load {source.base}{' with an adapter' if adapter else ''}. {brief(error)}") from None
    if not any(weight.requires_grad for weight in model.parameters()):
        raise UserError("The model has no trainable weights. Load an adapter with is_trainable=True.")
    for weight in model.parameters():
        if weight.is_floating_point() and ((weight.requires_grad and needs_masters) or not frozen_in_bf16):
            weight.data = weight.data.float()
    return model


def stop_token_ids(model: Any, tokenizer: Any) -> set[int]:
    """Chat models often end a turn with one token and a document with another, named in different files."""
    ids: set[int] = set()
    for holder in (tokenizer, getattr(model, "generation_config", None), model.config.get_text_config()):
        found = getattr(holder, "eos_token_id", None)
        ids.update([found] if isinstance(found, int) else found or [])
    return ids
