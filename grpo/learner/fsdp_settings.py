"""The launcher's FSDP settings. We call FSDP2 ourselves, so one that asks for anything else is refused."""

import os

from grpo.runtime.errors import UserError

_BY_LAYER = "each decoder layer is a unit"
_IN_FULL = "the weights are sharded in full; launch/zero2.yaml keeps them whole"
_OF_FSDP1 = "that is a setting of FSDP1"

# Each variable that the launcher sets, with the setting's name, the values that are what we do, and what that is.
_SETTINGS = {
    "FSDP_OFFLOAD_PARAMS": ("offload_params", ("false",), "only launch/zero3_offload.yaml offloads"),
    "FSDP_SHARDING_STRATEGY": ("sharding_strategy", ("full_shard", "1"), _IN_FULL),
    "FSDP_RESHARD_AFTER_FORWARD": ("reshard_after_forward", ("true",), _IN_FULL),
    "FSDP_AUTO_WRAP_POLICY": ("auto_wrap_policy", ("transformer_based_wrap",), _BY_LAYER),
    "FSDP_TRANSFORMER_CLS_TO_WRAP": ("transformer_layer_cls_to_wrap", (), _BY_LAYER),
    "FSDP_IGNORED_MODULES": ("ignored_modules", (), _BY_LAYER),
    "FSDP_BACKWARD_PREFETCH": ("backward_prefetch", ("backward_pre",), _OF_FSDP1),
    "FSDP_FORWARD_PREFETCH": ("forward_prefetch", ("false",), _OF_FSDP1),
    "FSDP_STATE_DICT_TYPE": ("state_dict_type", ("sharded_state_dict",), "each rank writes its part of a checkpoint"),
    "FSDP_ACTIVATION_CHECKPOINTING": ("activation_checkpointing", ("false",), "optim.activation_checkpointing sets it"),
    "FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD": ("activation_checkpointing_offload", ("false",), "none are offloaded"),
}


def take_fsdp_settings() -> None:
    """Checks them, and keeps transformers from acting on them."""
    if os.environ.get("FSDP_VERSION") != "2":
        raise UserError("The launcher asks for FSDP1, and grpo has FSDP2. Use launch/fsdp.yaml.")
    for variable, (name, allowed, reason) in _SETTINGS.items():
        value = os.environ.get(variable, "")
        if value.lower() not in ("", "none", *allowed):
            raise UserError(f"The launcher's FSDP settings have fsdp_{name} = {value}, but {reason}. Leave it out.")
    for variable, value in os.environ.items():
        if variable.startswith("PARALLELISM_CONFIG_") and variable.endswith("_SIZE") and value not in ("1", "None"):
            raise UserError("The launcher has a parallelism_config, but FSDP2 shards over all the ranks. Leave it out.")
    # With it, any model that loads on a rank but the first, such as a teacher, has zeros for its rotary frequencies.
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
