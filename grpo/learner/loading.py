"""Loads a model onto the ranks, and checks the fast path on it."""

import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import ProcessorMixin

from grpo.learner.config import LearnerSettings
from grpo.learner.launch import Launch, choose_precision
from grpo.learner.samples import SampleLimits
from grpo.learner.sharding import choose_sharding
from grpo.learner.sharding.interface import Sharding
from grpo.models.classifier_policy import ClassifierPolicy
from grpo.models.classifier_source import check_trainable, inspect_any_model
from grpo.models.config import LoadingConfig
from grpo.models.deferred import DeferredTensor, blocks, read_onto
from grpo.models.hardware import Precision
from grpo.models.loading import load_model, new_adapter
from grpo.models.memory import is_out_of_memory, return_large_blocks
from grpo.models.packing import pack
from grpo.models.parity import choose_path
from grpo.models.policy import Policy
from grpo.models.source import ModelSource
from grpo.runtime.console import say_loading, warn
from grpo.runtime.errors import UserError, brief
from grpo.runtime.ranks import Ranks
from grpo.runtime.seeds import derive_seed


@dataclass(frozen=True)
class LoadedPolicy:
    """A policy that is ready to train, and what is known about it."""

    source: ModelSource
    adapter: Any  # the PEFT config of what is trained, if that is an adapter
    precision: Precision
    sharding: Sharding
    limits: SampleLimits
    checksums: list[float]  # of the trained weights as they were loaded, to tell one reference model from another

    @property
    def is_adapter(self) -> bool:
        return self.adapter is not None


def load_policy(
    model: Any,
    config: LearnerSettings,
    launch: Launch,
    tokenizer: Any,
    peft_config: Any,
    max_length: int | None,
    resumed_adapter: dict[str, Any] | None = None,
) -> LoadedPolicy:
    """Every rank calls it. `model` may be a `ModelSource`, where the caller has inspected it already."""
    ranks = launch.ranks
    is_leader = ranks.rank == 0
    if model is None:
        raise UserError("There is no model to train. Give a Hub id, a folder or a loaded model.")
    _check_whole(model.model if isinstance(model, ModelSource) else model)
    precision = ranks.all_gather(choose_precision(config, launch.device))[0]
    strategy = choose_sharding(launch, config, precision)
    if isinstance(model, ModelSource):
        source = model
    else:
        source = inspect_any_model(str(model) if isinstance(model, Path) else model, tokenizer, config.loading)
        is_whole_language_model = isinstance(source.model, str) and not source.adapter and not source.is_classifier
        if is_whole_language_model and not _asks_for_images(tokenizer, config.loading):
            source = source.text_model()
    if source.is_classifier:
        check_trainable(source)
    added_adapter = new_adapter(source, config.lora, peft_config, resumed_adapter)

    if launch.device.type == "cpu" and not strategy.is_replicated:
        return_large_blocks()
    torch.manual_seed(derive_seed(config.seed, "weights"))
    say_loading(f"the weights of {source.base or 'the model'}, and checking the fast path")
    # A sharding strategy widens its own shard of a model that came loaded. A deferred tensor is widened as it is read.
    needs_masters = strategy.is_replicated or isinstance(source.model, str)
    defers = ranks.count > 1 or not strategy.is_replicated
    loaded = load_model(source, added_adapter, precision, needs_masters, defers)
    if strategy.is_replicated:
        read_onto(loaded, launch.device)
    loaded.zero_grad()  # a model that came loaded may hold a gradient
    trained = [weight for weight in loaded.parameters() if weight.requires_grad]
    if not trained:
        raise UserError("All that would be trained is in the vision tower, which is frozen. Set loading.train_vision.")
    checksums = _checksums(trained, ranks)  # it waits with no timeout, however long the others take to load

    policy_class = ClassifierPolicy if source.is_classifier else Policy
    policy = policy_class(loaded, precision, source.open_vision(loaded))
    sharding = strategy(policy, config, launch)
    misfit = _processor_misfit(policy)
    if misfit:
        policy.vision = None
    longest = max_length or source.context_length or sys.maxsize
    reasons = [reason for reason in ranks.all_gather(choose_path(policy, longest)) if reason]
    policy.fast = not reasons
    if reasons and is_leader:
        warn(f"This model takes the plain path, which is exact and slower: {reasons[0]}.")

    why_blind = misfit or _why_blind(source, sharding)
    if why_blind and source.reads_images and isinstance(model, ModelSource):  # its caller expects images
        advice = "If a run's rows have none, set episodes.images to false."
        raise UserError(f"The policy cannot be shown images: {why_blind}. {advice}")

    # The fast path knows only the position encoding that LongRoPE has before its switch.
    readable = policy.rope_switch if policy.fast and policy.rope_switch else source.context_length
    limits = SampleLimits(
        vocabulary=policy.text_config.vocab_size,
        max_length=readable,
        pad_id=source.tokenizer.pad_token_id,
        placeholder_id=source.processor.placeholder_id if source.processor else None,
        why_blind=why_blind,
        is_classifier=source.is_classifier,
    )
    return LoadedPolicy(source, added_adapter or source.adapter, precision, sharding, limits, checksums)


def _checksums(weights: list[torch.Tensor], ranks: Ranks) -> list[float]:
    """The sum of each weight. The ranks share the reading of one that is in a file, and any other is rank 0's."""
    sums = []
    for weight in weights:
        readers = ranks.count if isinstance(weight, DeferredTensor) else 1
        size = math.ceil(weight.numel() / readers)
        own = range(weight.numel())[size * ranks.rank :][:size]
        sums.append(sum((block.sum(dtype=torch.float64) for block in blocks(weight, own)), torch.tensor(0.0)).item())
    return [sum(parts) for parts in zip(*ranks.all_gather(sums), strict=True)]


def _processor_misfit(policy: Policy) -> str | None:
    """Why the model's own forward pass does not take an image as its processor gives it, if it does not."""
    if policy.vision is None:
        return None
    try:
        with torch.no_grad():
            policy(pack(policy.vision.probe()[:1], budget=0)[0])
    except Exception as error:  # an architecture can reject the call in any way
        if is_out_of_memory(error):
            raise
        return f"the model does not take what its processor gives; check loading.processor_kwargs ({brief(error)})"
    return None


def _why_blind(source: ModelSource, sharding: Sharding) -> str | None:
    """Why samples may not have images, if they may not."""
    if source.processor is None:
        return source.why_blind
    if not source.reads_images:
        return "it was loaded for a run without images"
    if sharding.is_sharded and not sharding.policy.fast:
        return f"on the plain path, images do not work under {sharding.name}. Use launch/zero2.yaml"
    return None


def _asks_for_images(tokenizer: Any, loading: LoadingConfig) -> bool:
    """Whether a script, whose samples are not known yet, has shown that it means to give the model images."""
    return isinstance(tokenizer, ProcessorMixin) or loading.train_vision or bool(loading.processor_kwargs)


def _check_whole(model: Any) -> None:
    """Such a model's parameters are empty, and it would train and be saved as zeros."""
    if isinstance(model, torch.nn.Module) and hasattr(model, "_is_fsdp_managed_module"):
        raise UserError("The model is already sharded by FSDP. Give its Hub id or folder instead.")
    if isinstance(model, torch.nn.Module) and any(hasattr(weight, "ds_id") for weight in model.parameters()):
        raise UserError(
            "The model is already sharded by DeepSpeed, as transformers does under ZeRO-3 once a TrainingArguments "
            "has been made. Give its Hub id or folder instead."
        )
