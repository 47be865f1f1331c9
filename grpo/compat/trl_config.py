"""Reads a real `trl.GRPOConfig` back into the keywords that it was made from. Never imports trl."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from grpo.compat.table import DEFAULTS, LACKING
from grpo.runtime.errors import UserError

# TRL's config has already applied these to torch and Accelerate, so they hold here too.
_ALREADY_APPLIED = ("use_cpu", "tf32", "ddp_backend")
# The values that TRL's config fills in for itself, in settings that have no effect here.
_FILLED_IN = {"dataloader_pin_memory": False, "disable_tqdm": True, "do_eval": True, "pad_to_multiple_of": None}
_GENERATION_BATCH = ("generation_batch_size", "steps_per_generation")


def is_trl_config(thing: Any) -> bool:
    """Whether it is a `trl.GRPOConfig`, or of a class derived from that."""
    return any(_is_from_trl(kind) and kind.__name__ == "GRPOConfig" for kind in type(thing).__mro__)


def keywords_of(args: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of `args` that are not at TRL's defaults, with `overrides` over them.

    Fields that a script's own subclass adds are left out. They are for the script, and TRL's trainer skips them too.
    """
    trl_class = next(kind for kind in type(args).__mro__ if _is_from_trl(kind))
    keywords = {}
    for field in dataclasses.fields(trl_class):
        value = getattr(args, field.name)
        if _needs_translating(field, value):
            keywords[field.name] = value
    if keywords.get("deepspeed"):
        raise UserError(
            "deepspeed is not supported in a trl.GRPOConfig. Leave it out, and choose the ZeRO stage at the launch: "
            "accelerate launch --config_file launch/zero2.yaml."
        )
    if hasattr(args, "activation_checkpointing"):  # the older name is then a copy, which transformers does not read
        keywords.pop("gradient_checkpointing", None)
    if isinstance(keywords.get("resume_from_checkpoint"), str):  # as in TRL, it is the script's to pass to `train`
        del keywords["resume_from_checkpoint"]
    for name in _GENERATION_BATCH:
        keywords.pop(name, None)
    if overrides.keys().isdisjoint(_GENERATION_BATCH):
        keywords |= _generation_batch(args)
    return keywords | _launcher_precision(args) | dict(overrides)


def _is_from_trl(kind: type) -> bool:
    return kind.__module__.startswith("trl.")


def _needs_translating(field: dataclasses.Field[Any], value: Any) -> bool:
    # Compared with the table's default, since another version of TRL may have another.
    table_defaults = DEFAULTS | LACKING
    if field.name in table_defaults:
        return bool(value != table_defaults[field.name])
    if field.name in _ALREADY_APPLIED:
        return False
    if field.name in _FILLED_IN and value == _FILLED_IN[field.name]:
        return False
    if field.name == "accelerator_config":
        return bool(value != type(value)())
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    are_both_empty = not value and not default
    return not are_both_empty and bool(value != default)


def _generation_batch(args: Any) -> dict[str, int]:
    """TRL's config works out both sizes of a generation batch from whichever was given, and accepts only one."""
    responses_per_pass = args.per_device_train_batch_size * args.world_size
    if args.generation_batch_size != responses_per_pass * args.steps_per_generation:
        raise UserError(
            f"generation_batch_size = {args.generation_batch_size} is not per_device_train_batch_size x the ranks x "
            f"steps_per_generation = {args.per_device_train_batch_size} x {args.world_size} x "
            f"{args.steps_per_generation}. Give these when the trl.GRPOConfig is made; do not assign them later."
        )
    if args.steps_per_generation == args.gradient_accumulation_steps:  # what TRL chooses when given neither
        return {}
    return {"steps_per_generation": args.steps_per_generation}


def _launcher_precision(args: Any) -> dict[str, bool]:
    """With both `bf16` and `fp16` off, TRL follows the launcher's `mixed_precision`."""
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    if launched in ("bf16", "fp16") and not args.bf16 and not args.fp16:
        return {launched: True}
    return {}
