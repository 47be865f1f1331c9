"""Loads a model or an adapter for training, in two stages.

`inspect_model` reads what is cheap and can be wrong: the config, the tokenizer and the adapter's config. Only then does
`load_model` read the weights.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AddedToken,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
)
from transformers.utils import find_adapter_config_file

from grpo.models.adapters import add_new, add_saved, check_beside_new_tokens, lora_config, trained_tokens
from grpo.models.base_record import BaseRecord, find_file, read_base_record
from grpo.models.config import LoadingConfig, LoraConfig
from grpo.models.embeddings import resize
from grpo.models.hardware import DTYPES, Precision
from grpo.models.precision import empty_model
from grpo.models.quantization import choose_quantization, is_bitsandbytes, kind_of, quantization_of, quantized_layers
from grpo.models.special_tokens import LISTED_TAGS, special_tokens
from grpo.runtime.errors import UserError, brief


@dataclass(frozen=True)
class ModelSource:
    """All that is known of a model before its weights are read."""

    model: Any  # a Hub id, a folder or a loaded model
    base: str  # where the base weights are, which for an adapter is elsewhere
    config: Any
    tokenizer: Any
    adapter: Any  # the PEFT config, if `model` is an adapter
    rows: int  # the embeddings that the tokenizer needs
    new_tokens: tuple[int, ...] = ()  # whose embeddings a new adapter must train
    quantization: dict[str, Any] = field(default_factory=dict)  # the model's own settings, or those to load it with
    revision: str | None = None  # of `model`
    base_record: BaseRecord | None = None  # if `model` is an adapter that we saved

    @property
    def base_revision(self) -> str | None:
        return self.adapter.revision if self.adapter else self.revision

    @property
    def is_resized(self) -> bool:
        return self.rows != self.config.get_text_config().vocab_size

    @property
    def context_length(self) -> int | None:
        return context_length(self.config)

    @property
    def is_part_of_checkpoint(self) -> bool:
        """Whether transformers loads only the text model of a larger checkpoint, such as a vision-language one."""
        if not isinstance(self.model, str) or self.config.get_text_config() is self.config:
            return False
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)].__name__ not in (self.config.architectures or [])


def context_length(config: Any) -> int | None:
    """The most tokens that a model's config says it takes, if it says."""
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if length and length > 0 else None


def inspect_model(model: Any, tokenizer: Any = None, loading: LoadingConfig | None = None) -> ModelSource:
    """Reads all but the weights of a Hub id, a folder or a loaded model. `tokenizer` replaces the model's own."""
    loading = loading or LoadingConfig()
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
            base, config, adapter = _read_configs(name, revision)
        if tokenizer is None:
            tokenizer = _own_tokenizer(name, revision, adapter)
        record = read_base_record(name, revision) if adapter and not is_loaded else None
    except (OSError, ValueError) as error:
        how = ": there is no such folder, so it was taken for a Hub id" if is_hub_id else ""
        raise UserError(f"Cannot load the model or tokenizer {name!r}{how}. {brief(error)}") from None
    if not is_loaded and (config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING):
        raise UserError(f"{name} is a {config.model_type} model, not a causal language model.")

    rows = config.get_text_config().vocab_size
    size_as_given = len(tokenizer)
    # Some models, such as Gemma 3, come with more tokens than embeddings. Those are new only if the user added more.
    is_extended = size_as_given > rows and size_as_given > _own_tokenizer_size(name, revision, adapter)
    tokenizer = _with_tokens(tokenizer, loading.added_tokens)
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
    )


def _read_configs(name: str, revision: str | None) -> tuple[str, Any, Any]:
    """The base's name, the base's config, and the adapter's config or None, for a folder or a Hub id."""
    base = name
    base_revision = revision
    adapter = None
    if find_adapter_config_file(name, revision=revision):
        adapter = peft.PeftConfig.from_pretrained(name, revision=revision)
        base = adapter.base_model_name_or_path
        base_revision = adapter.revision
    return base, AutoConfig.from_pretrained(base, revision=base_revision, trust_remote_code=False), adapter


def _check_adapter_knows(tokens: set[int], adapter: Any, tokenizer: Any) -> None:
    """Refuses tokens that the base has no embedding for, unless the adapter has one."""
    untrained = tokens - trained_tokens(adapter)
    if untrained:
        raise UserError(
            f"The token {tokenizer.convert_ids_to_tokens(min(untrained))!r} is new, and the adapter in `model` has no "
            "embedding for it. Merge that adapter with `grpo export`, and train a new one."
        )


def _own_tokenizer_size(name: str, revision: str | None, adapter: Any) -> int:
    """How many tokens the model's own tokenizer has; 0 if there is none to load."""
    if name:
        with suppress(OSError, ValueError):
            return len(_own_tokenizer(name, revision, adapter))
    return 0


def _own_tokenizer(name: str, revision: str | None, adapter: Any) -> Any:
    """The tokenizer that a model comes with. An adapter that has none takes its base's."""
    if adapter and not find_file(name, "tokenizer_config.json", revision):
        name = adapter.base_model_name_or_path
        revision = adapter.revision
    return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)


def _with_tokens(tokenizer: Any, tokens: Sequence[str]) -> Any:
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


def load_tokenizer(name: str) -> Any:
    try:
        return AutoTokenizer.from_pretrained(str(Path(name).expanduser()), trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the tokenizer {name!r}. {brief(error)}") from None


def new_adapter(source: ModelSource, lora: LoraConfig, peft_config: Any) -> Any:
    """The PEFT config of the adapter to add, if any. Refuses settings that do not fit the model or each other."""
    if peft_config is not None and (lora.rank or source.adapter):
        raise UserError("peft_config adds an adapter, so lora.rank must be 0 and the model not an adapter already.")
    if source.adapter and lora.rank not in (0, getattr(source.adapter, "r", None)):
        raise UserError(f"lora.rank = {lora.rank} is not the rank of the adapter in `model`. Leave it out.")
    for name in ("modules_to_save", "use_rslora", "use_dora"):
        asked = getattr(lora, name)
        if source.adapter and asked and asked != getattr(source.adapter, name, None):
            raise UserError(f"lora.{name} = {asked} is not so for the adapter in `model`. Leave it out.")
    adapter = lora_config(lora) if lora.rank and not source.adapter else peft_config
    if source.quantization and not is_bitsandbytes(source.quantization):
        raise UserError(
            f"{source.base} is quantised by {kind_of(source.quantization)}, which cannot be trained here. "
            "Take its unquantised version, with loading.quantization nf4."
        )
    if source.quantization and not adapter and not source.adapter:
        raise UserError(f"Weights in {kind_of(source.quantization)} are frozen, so train an adapter: set lora.rank.")
    if adapter and source.new_tokens and not isinstance(adapter, peft.LoraConfig):
        raise UserError(f"New tokens can be trained beside LoRA, and peft_config is a {type(adapter).__name__}.")
    if adapter and source.new_tokens:
        check_beside_new_tokens(adapter, empty_model(source.config) if isinstance(source.model, str) else source.model)
    return adapter


def load_model(source: ModelSource, adapter: Any, precision: Precision, needs_masters: bool = True) -> Any:
    """The model with its trained weights in fp32, to be the masters. `cast_model` then puts it in `precision`.

    A frozen base needs no masters, and is read in `precision`. So is all of the model without `needs_masters`.
    """
    base_has_masters = needs_masters and not adapter and not source.adapter
    base = load_base(source, dtype=torch.float32 if base_has_masters else DTYPES[precision])
    model = with_adapter(base, source, adapter)
    if not any(weight.requires_grad for weight in model.parameters()):
        raise UserError("The model has no trainable weights. Load an adapter with is_trainable=True.")
    packed = {layer.weight for layer in quantized_layers(model)}  # their bits may be stored as floats
    for weight in set(model.parameters()) - packed:
        is_master = weight.requires_grad and needs_masters
        if weight.is_floating_point() and (is_master or precision == "fp32"):
            weight.data = weight.data.float()
    if precision == "fp32":  # it may have come loaded in another, and a saved adapter records this one
        model.config.dtype = torch.float32
    return model


def load_base(source: ModelSource, dtype: torch.dtype, on_cpu: bool = False) -> Any:
    """The model without any adapter. Transformers puts a quantised one straight on this rank's GPU, unless `on_cpu`."""
    model = source.model
    if isinstance(model, str):
        options: dict[str, Any] = {"device_map": {"": "cpu"}} if on_cpu and source.quantization else {}
        if source.quantization and not quantization_of(source.config):
            options["quantization_config"] = BitsAndBytesConfig.from_dict(
                source.quantization | {"bnb_4bit_compute_dtype": dtype}
            )
        with _explained(source.base):
            model = AutoModelForCausalLM.from_pretrained(
                source.base, revision=source.base_revision, dtype=dtype, trust_remote_code=False, **options
            )
    if source.is_resized:
        resize(model, source.rows)
    return model


def with_adapter(base: Any, source: ModelSource, adapter: Any) -> Any:
    """The base under the adapter that `source` has saved, or under the new `adapter`, or else as it is."""
    with _explained(f"{source.base} with an adapter"):
        if source.adapter and isinstance(source.model, str):
            return add_saved(base, source.model, source.adapter, source.revision)
        return add_new(base, adapter, source.new_tokens, source.revision) if adapter else base


@contextmanager
def _explained(what: str) -> Iterator[None]:
    """Turns a failure to load `what` into a `UserError`."""
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"Cannot load {what}. {brief(error)}") from None


def stop_token_ids(model: Any, tokenizer: Any) -> set[int]:
    """Every id that ends a response. Chat models often have one for a turn and one for a document, in other files."""
    holders = (tokenizer, getattr(model, "generation_config", None), model.config.get_text_config())
    return {token for holder in holders for token in eos_ids(holder)}


def eos_ids(holder: Any) -> list[int]:
    """The EOS ids of a tokenizer or a config, which may name none, one or several."""
    found = getattr(holder, "eos_token_id", None)
    return [found] if isinstance(found, int) else list(found or [])
