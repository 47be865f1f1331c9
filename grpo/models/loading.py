"""Loads a model or an adapter for training, in two stages.

`inspect_model` reads what is cheap and can be wrong: the config, the tokenizer, the processor and the adapter's config.
Only then does `load_model` read the weights.
"""

import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors import SafetensorError
from transformers import AddedToken, AutoConfig, AutoTokenizer, BitsAndBytesConfig, ProcessorMixin
from transformers.utils import find_adapter_config_file

from grpo.models.adapters import (
    add_new,
    add_saved,
    check_beside_new_tokens,
    lora_config,
    stored_adapter,
    trained_tokens,
)
from grpo.models.architectures import auto_class, empty_model, is_language_model, is_multimodal, text_part
from grpo.models.base_record import BaseRecord, find_file, read_base_record
from grpo.models.config import LoadingConfig, LoraConfig
from grpo.models.embeddings import resize
from grpo.models.hardware import DTYPES, Precision
from grpo.models.quantization import (
    check_can_quantize,
    choose_quantization,
    is_bitsandbytes,
    kind_of,
    quantization_of,
    quantized_layers,
    untrainable_quantization,
)
from grpo.models.special_tokens import LISTED_TAGS, special_tokens
from grpo.models.vision import open_vision
from grpo.models.vision.interface import Vision
from grpo.models.vision.loading import Origin, load_processor
from grpo.models.vision.processor import Processor
from grpo.models.vision.tower import tower_modules, tower_weights
from grpo.runtime.errors import UserError, brief

_TEXT_MODEL_ALONE = (
    "only its text model is loaded, as it is for an adapter or a checkpoint of a run on text, and for a Learner "
    "whose `tokenizer` is not the processor"
)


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
    processor: Processor | None = None  # None if the model cannot see
    why_blind: str = "it is a text model"  # if there is no processor
    reads_images: bool = False  # whether the policy is to be shown any
    whole_config: Any = None  # the checkpoint's, if only its text model is loaded
    train_vision: bool = False
    trust_remote_code: bool = False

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
        """Whether only the text model of a multimodal checkpoint is loaded."""
        return self.whole_config is not None

    def outline(self) -> Any:
        """The model's modules: a loaded model itself, and otherwise one without weights."""
        if not isinstance(self.model, str):
            return self.model
        with _explained(self.base):
            if self.is_part_of_checkpoint:  # the text config alone may have no auto class
                return empty_model(self.whole_config, trust_remote_code=self.trust_remote_code, text_alone=True)
            return empty_model(self.config, trust_remote_code=self.trust_remote_code)

    def open_vision(self, model: Any) -> Vision | None:
        """The image side of the model that was loaded from this source, if it is to be shown images."""
        return open_vision(model, self.processor) if self.processor and self.reads_images else None

    def for_text(self) -> "ModelSource":
        """The source for a run without images. Where transformers can load the text model alone, only that is loaded.

        What is saved then loads with `AutoModelForCausalLM`. An adapter that was saved on the whole model stays on it.
        """
        if self.train_vision:
            raise UserError("loading.train_vision is on, and there are no images to train the vision tower on.")
        source = replace(self, reads_images=False)
        if self.adapter or not isinstance(self.model, str):
            return source
        return source.text_model()

    def text_model(self) -> "ModelSource":
        """The source that loads what `AutoModelForCausalLM` does, which for Qwen3.5 leaves out the vision tower."""
        config = text_part(self.config)
        if config is None:
            return self
        return replace(
            self,
            config=config,
            processor=None,
            why_blind=_TEXT_MODEL_ALONE,
            reads_images=False,
            whole_config=self.config,
        )


def context_length(config: Any) -> int | None:
    """The most tokens that a model's config says it takes, if it says."""
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if length and length > 0 else None


def inspect_model(model: Any, tokenizer: Any = None, loading: LoadingConfig | None = None) -> ModelSource:
    """Reads all but the weights of a Hub id, a folder or a loaded model.

    `tokenizer`, which may be a processor, replaces the model's own.
    """
    loading = loading or LoadingConfig()
    trust = loading.trust_remote_code
    given_processor = tokenizer if isinstance(tokenizer, ProcessorMixin) else None
    if given_processor:
        tokenizer = given_processor.tokenizer
    keeps_template = given_processor is None and tokenizer is not None and bool(tokenizer.chat_template)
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
            tokenizer = _own_tokenizer(name, revision, adapter, trust)
        record = read_base_record(name, revision) if adapter and not is_loaded else None
    except (OSError, ValueError, ImportError) as error:
        _check_trust(name, error)
        how = ": there is no such folder, so it was taken for a Hub id" if is_hub_id else ""
        raise UserError(f"Cannot load the model or tokenizer {name!r}{how}. {brief(error)}") from None
    if not is_loaded and not is_language_model(config):
        raise UserError(f"{name} is a {config.model_type} model, not a causal language model.")

    rows = config.get_text_config().vocab_size
    size_as_given = len(tokenizer)
    # Some models, such as Gemma 3, come with more tokens than embeddings. Those are new only if the user added more.
    is_extended = size_as_given > rows and size_as_given > _own_tokenizer_size(name, revision, adapter, trust)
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
    source = ModelSource(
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
    if source.adapter and not is_loaded and text_part(config) and _is_on_text_model(name, revision):
        source = source.text_model()
    if is_multimodal(source.config):
        source = _with_processor(source, name, given_processor, loading, keeps_template)
    elif text_part(source.config) and not is_loaded:  # what else it has, such as an audio encoder, has no use here
        source = source.text_model()
    for setting in ("train_vision", "processor_kwargs"):
        if getattr(loading, setting) and source.processor is None:
            raise UserError(f"loading.{setting} is for a model that sees, and this one does not: {source.why_blind}.")
    return source


def _is_on_text_model(adapter: str, revision: str | None) -> bool:
    """Whether a saved adapter's tensors are named for the text model alone, and not for the whole multimodal one."""
    with _explained(f"the adapter {adapter}"):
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


def _check_trust(name: str, error: Exception) -> None:
    """Names our setting, where transformers has refused to run the code that a model comes with."""
    if "trust_remote_code" in str(error):
        raise UserError(
            f"{name} comes with Python code of its own, which must run to load it. If you trust that code, set "
            "loading.trust_remote_code to true (for `grpo eval` and `grpo export`: --trust_remote_code true)."
        ) from None


def _read_configs(name: str, revision: str | None, trust: bool) -> tuple[str, Any, Any]:
    """The base's name, the base's config, and the adapter's config or None, for a folder or a Hub id."""
    base = name
    base_revision = revision
    adapter = None
    if find_adapter_config_file(name, revision=revision):
        adapter = peft.PeftConfig.from_pretrained(name, revision=revision)
        base = adapter.base_model_name_or_path
        base_revision = adapter.revision
    return base, AutoConfig.from_pretrained(base, revision=base_revision, trust_remote_code=trust), adapter


def _check_adapter_knows(tokens: set[int], adapter: Any, tokenizer: Any) -> None:
    """Refuses tokens that the base has no embedding for, unless the adapter has one."""
    untrained = tokens - trained_tokens(adapter)
    if untrained:
        raise UserError(
            f"The token {tokenizer.convert_ids_to_tokens(min(untrained))!r} is new, and the adapter in `model` has no "
            "embedding for it. Merge that adapter with `grpo export`, and train a new one."
        )


def _own_tokenizer_size(name: str, revision: str | None, adapter: Any, trust: bool) -> int:
    """How many tokens the model's own tokenizer has; 0 if there is none to load."""
    if name:
        with suppress(OSError, ValueError):
            return len(_own_tokenizer(name, revision, adapter, trust))
    return 0


def _own_tokenizer(name: str, revision: str | None, adapter: Any, trust: bool) -> Any:
    """The tokenizer that a model comes with. An adapter that has none takes its base's."""
    if adapter and not find_file(name, "tokenizer_config.json", revision):
        name = adapter.base_model_name_or_path
        revision = adapter.revision
    return _read_tokenizer(name, revision, trust)


def _read_tokenizer(name: str, revision: str | None, trust: bool) -> Any:
    """Where vLLM has installed `mistral-common`, transformers would prefer that, which has no chat template."""
    has_both_formats = all(find_file(name, file, revision) for file in ("tekken.json", "tokenizer.json"))
    options = {"mistral_format": False} if has_both_formats else {}
    return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trust, **options)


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


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    try:
        return _read_tokenizer(str(Path(name).expanduser()), revision=None, trust=trust_remote_code)
    except (OSError, ValueError) as error:
        _check_trust(name, error)
        raise UserError(f"Cannot load the tokenizer {name!r}. {brief(error)}") from None


def new_adapter(source: ModelSource, lora: LoraConfig, peft_config: Any, resumed: dict[str, Any] | None = None) -> Any:
    """The PEFT config of the adapter to add, if any. Refuses settings that do not fit the model or each other.

    `resumed` is the adapter that a checkpoint describes, whose targets hold whatever the default is.
    """
    if peft_config is not None and (lora.rank or source.adapter):
        raise UserError("peft_config adds an adapter, so lora.rank must be 0 and the model not an adapter already.")
    if source.adapter and lora.rank not in (0, getattr(source.adapter, "r", None)):
        raise UserError(f"lora.rank = {lora.rank} is not the rank of the adapter in `model`. Leave it out.")
    for name in ("modules_to_save", "use_rslora", "use_dora"):
        asked = getattr(lora, name)
        if source.adapter and asked and asked != getattr(source.adapter, name, None):
            raise UserError(f"lora.{name} = {asked} is not so for the adapter in `model`. Leave it out.")
    adapter = peft_config
    if lora.rank and not source.adapter:
        adapter = stored_adapter(resumed) if resumed else _lora_for(source, lora)
    if source.quantization and not is_bitsandbytes(source.quantization):
        raise untrainable_quantization(source.outline(), source.base, kind_of(source.quantization))
    if source.quantization and not (quantization_of(source.config) or source.adapter or resumed):
        check_can_quantize(source.outline(), kind_of(source.quantization))
    if source.quantization and not adapter and not source.adapter:
        raise UserError(f"Weights in {kind_of(source.quantization)} are frozen, so train an adapter: set lora.rank.")
    if adapter and source.new_tokens and not isinstance(adapter, peft.LoraConfig):
        raise UserError(f"New tokens can be trained beside LoRA, and peft_config is a {type(adapter).__name__}.")
    if adapter and source.new_tokens:
        check_beside_new_tokens(adapter, source.outline())
    return adapter


def _lora_for(source: ModelSource, lora: LoraConfig) -> Any:
    outline = source.outline()
    towers = list(tower_modules(outline).values()) if source.train_vision else []
    return lora_config(lora, outline, towers)


def load_model(source: ModelSource, adapter: Any, precision: Precision, needs_masters: bool = True) -> Any:
    """The model with its trained weights in fp32, to be the masters. `cast_model` then puts it in `precision`.

    A frozen base needs no masters, and is read in `precision`. So is all of the model without `needs_masters`.
    A vision tower is frozen, with any adapter's layers in it, unless `source.train_vision`.
    """
    base_has_masters = needs_masters and not adapter and not source.adapter
    base = load_base(source, dtype=torch.float32 if base_has_masters else DTYPES[precision])
    model = with_adapter(base, source, adapter)
    if not any(weight.requires_grad for weight in model.parameters()):
        raise UserError("The model has no trainable weights. Load an adapter with is_trainable=True.")
    if not source.train_vision:
        for weight in tower_weights(model):
            weight.requires_grad = False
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
            model, report = auto_class(source.config).from_pretrained(
                source.base,
                revision=source.base_revision,
                dtype=dtype,
                trust_remote_code=source.trust_remote_code,
                output_loading_info=True,
                **options,
            )
        _check_not_random(model, source, set(report["missing_keys"]))
    if source.is_resized:
        resize(model, source.rows)
    return model


def _check_not_random(model: Any, source: ModelSource, missing: set[str]) -> None:
    """Refuses a checkpoint without embeddings, or without a tower that is needed. Transformers draws them at random."""
    needed = {model.get_input_embeddings().weight, *(tower_weights(model) if source.reads_images else [])}
    for name, weight in model.named_parameters():
        if name in missing and weight in needed:
            raise UserError(
                f"{source.base} has no weights for {name} and {len(missing) - 1} other tensors of "
                f"{type(model).__name__}, so they would be random."
            )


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
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        _check_trust(what, error)
        raise UserError(f"Cannot load {what}. {brief(error)}") from None


def stop_token_ids(model: Any, tokenizer: Any) -> set[int]:
    """Every id that ends a response. Chat models often have one for a turn and one for a document, in other files."""
    holders = (tokenizer, getattr(model, "generation_config", None), model.config.get_text_config())
    return {token for holder in holders for token in eos_ids(holder)}


def eos_ids(holder: Any) -> list[int]:
    """The EOS ids of a tokenizer or a config, which may name none, one or several."""
    found = getattr(holder, "eos_token_id", None)
    return [found] if isinstance(found, int) else list(found or [])
