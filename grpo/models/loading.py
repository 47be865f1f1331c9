"""Reads the weights of a model that `inspection` has passed, and puts any adapter on them."""

from contextlib import nullcontext
from typing import Any

import peft
import torch
from transformers import BitsAndBytesConfig

from grpo.models.adapters import (
    add_new,
    add_saved,
    check_beside_new_tokens,
    lora_config,
    stored_adapter,
)
from grpo.models.architectures import auto_class, head_modules
from grpo.models.classifier_adapters import add_saved_to_classifier, saved_names
from grpo.models.config import LoraConfig
from grpo.models.deferred import deferring_reads, set_values, values_of
from grpo.models.embeddings import resize
from grpo.models.hardware import DTYPES, Precision
from grpo.models.load_errors import explained, without_load_report
from grpo.models.quantization import (
    check_can_quantize,
    is_bitsandbytes,
    kind_of,
    quantization_of,
    quantized_layers,
    untrainable_quantization,
)
from grpo.models.source import ModelSource
from grpo.models.vision.tower import tower_modules, tower_weights
from grpo.runtime.errors import UserError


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


def load_model(
    source: ModelSource, adapter: Any, precision: Precision, needs_masters: bool = True, defers: bool = False
) -> Any:
    """The model with its trained weights in fp32, to be the masters. `cast_model` then puts it in `precision`.

    A frozen base needs no masters, and is read in `precision`. So is all of the model without `needs_masters`.
    A vision tower is frozen, with any adapter's layers in it, unless `source.train_vision`.
    With `defers`, the matrices that are in safetensors files are left there, as deferred tensors.
    """
    base_has_masters = needs_masters and not adapter and not source.adapter
    with deferring_reads() if defers and not source.quantization else nullcontext():
        base = load_base(source, dtype=torch.float32 if base_has_masters else DTYPES[precision])
        model = with_adapter(base, source, adapter)
    for buffer in model.buffers():
        set_values(buffer, values_of(buffer))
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
        if source.is_classifier:
            options["num_labels"] = source.config.num_labels
        with explained(source.base), without_load_report() if source.is_classifier else nullcontext():
            model, report = auto_class(source.config).from_pretrained(
                source.base,
                revision=source.base_revision,
                dtype=dtype,
                trust_remote_code=source.trust_remote_code,
                output_loading_info=True,
                use_kernels=False,  # on a GPU, transformers would fetch layers from the Hub and run them
                **options,
            )
        _check_not_random(model, source, set(report["missing_keys"]))
    if source.is_classifier:
        # Set on a model that is already made, the pad id does not freeze that token's embedding.
        model.config.get_text_config().pad_token_id = source.config.get_text_config().pad_token_id
        model.config.architectures = [type(model).__name__]
    if source.is_resized:
        resize(model, source.rows)
    return model


def _check_not_random(model: Any, source: ModelSource, missing: set[str]) -> None:
    """Refuses a checkpoint without embeddings, or without a tower that is needed. Transformers draws them at random.

    A classifier may lack only a head that is to be new, or what its adapter holds.
    """
    needed = {model.get_input_embeddings().weight, *(tower_weights(model) if source.reads_images else [])}
    if source.is_classifier:
        needed = set(model.parameters()).difference(tower_weights(model))
        if source.has_new_head:
            needed -= {weight for module in head_modules(model).values() for weight in module.parameters()}
        elif source.adapter:
            missing = missing - saved_names(source)
    for name, weight in model.named_parameters():
        if name in missing and weight in needed:
            raise UserError(
                f"{source.base} has no weights for {name} and {len(missing) - 1} other tensors of "
                f"{type(model).__name__}, so they would be random."
            )


def with_adapter(base: Any, source: ModelSource, adapter: Any) -> Any:
    """The base under the adapter that `source` has saved, or under the new `adapter`, or else as it is."""
    with explained(f"{source.base} with an adapter"):
        if source.adapter and isinstance(source.model, str):
            if source.is_classifier:
                return add_saved_to_classifier(base, source)
            return add_saved(base, source.model, source.adapter, source.revision)
        return add_new(base, adapter, source.new_tokens, source.revision) if adapter else base
