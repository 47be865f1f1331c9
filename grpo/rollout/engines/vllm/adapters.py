"""Decides whether vLLM gets an adapter as it is, or merged into all the weights.

vLLM drops the parts of an adapter that it has no layer for, and says so in its log at most. What is listed here was
read in its source, versions 0.32 and 0.36. `AdapterDelivery.check` finds what is not.
"""

import copy
from typing import Any

import torch
from peft.tuners import lora
from peft.utils.other import AuxiliaryTrainingWrapper

from grpo.models.adapters import add_new
from grpo.models.embeddings import embedding_layers, is_tied
from grpo.models.vision.tower import tower_modules
from grpo.rollout.engines.vllm.architecture import Architecture, text_model
from grpo.runtime.errors import UserError, brief

RANK_LIMITS = (8, 16, 32, 64, 128, 256, 320, 512)

_NOT_MERGEABLE = (
    "lora_bias",
    "alora_invocation_tokens",
    "layer_replication",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
)
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica")
_WITHOUT_LORA = (
    "aria",
    "bloom",
    "cohere2_moe",
    "cohere2_vision",
    "dbrx",
    "falcon",
    "falcon_mamba",
    "gemma3n",
    "gemma3n_text",
    "gpt2",
    "gptj",
    "kimi_linear",
    "llava_onevision",
    "mamba",
    "mamba2",
    "mimo_v2_flash",
    "stablelm",
    "zamba2",
)
# Their experts have the same path in vLLM as in transformers, and gates and up-projections in the order it expects.
_WITH_LORA_ON_EXPERTS = (
    "deepseek_v3",
    "glm4_moe",
    "gpt_oss",
    "olmoe",
    "qwen2_moe",
    "qwen3_5_moe_text",
    "qwen3_moe",
    "qwen3_next",
    "qwen3_vl_moe_text",
)


def adapter_obstacle(adapter: Any) -> str | None:
    """Why an adapter with this PEFT config can reach vLLM in neither way, if there is a reason."""
    if adapter.peft_type != "LORA":
        return f"it loads LoRA adapters only, and this is a {type(adapter).__name__}"
    used = [name for name in _NOT_MERGEABLE if getattr(adapter, name, None)]
    if used:
        return f"it does not load an adapter with {', '.join(used)}"
    if max([adapter.r, *adapter.rank_pattern.values()]) > RANK_LIMITS[-1]:
        return f"it loads adapters up to rank {RANK_LIMITS[-1]}"
    return None


def lora_layers(model: Any) -> dict[str, Any]:
    """PEFT's layers in a model, by path."""
    return {path: module for path, module in model.named_modules() if isinstance(module, lora.LoraLayer)}


class AdapterOutline:
    """The layers that a LoRA config adapts, and their ranks. PEFT may make more of a config than it says."""

    def __init__(self, adapter: Any, model: Any, has_images: bool, new_tokens: tuple[int, ...] = ()) -> None:
        """`model` has no weights, and gets the adapter's layers. Those in a tower count only if there are images."""
        self._changes_base = adapter.init_lora_weights not in _STARTS_THAT_KEEP_THE_BASE
        self._model = model
        self._was_tied = is_tied(model)
        adapter = copy.deepcopy(adapter)  # PEFT writes into it
        adapter.init_lora_weights = False  # other starts read the weights
        try:
            with torch.device("meta"):
                self._config = add_new(model, adapter, new_tokens, revision=None).active_peft_config
        except ValueError as error:
            raise UserError(f"Cannot put this adapter on the model. {brief(error)}") from None
        unused = set() if has_images else {part for tower in tower_modules(model).values() for part in tower.modules()}
        self._layers = {path: layer for path, layer in lora_layers(model).items() if layer not in unused}
        if not self._layers:
            raise UserError("This adapter is only on a vision tower, and there are no images. Adapt the text model.")

    @property
    def rank(self) -> int:
        """The highest of any layer. An expert's is its own, not that of all the experts together."""
        return max(rank for layer in self._layers.values() for rank in layer.r.values())

    @property
    def adapts_parameters(self) -> bool:
        """Whether it adapts parameters that are not a layer's weight, as those of fused experts."""
        return any(isinstance(layer, lora.ParamWrapper) for layer in self._layers.values())

    @property
    def trains_embeddings(self) -> bool:
        """Whether it trains the embeddings or the head themselves, whole or some rows."""
        return any(isinstance(end, AuxiliaryTrainingWrapper) for end in embedding_layers(self._model).values())

    def obstacle_to_merging(self) -> str | None:
        """Why the merged weights would not fit a server that holds the embeddings and the head as one tensor."""
        if not self._was_tied:
            return None
        ends = embedding_layers(self._model).values()
        if any(isinstance(end, lora.LoraLayer) for end in ends):
            return "an adapter on tied embeddings cannot be merged"
        in_embeddings, in_head = ({weight for weight in end.parameters() if weight.requires_grad} for end in ends)
        if in_embeddings != in_head:
            return "the adapter trains the tied embeddings and head apart (PEFT's ensure_weight_tying keeps them one)"
        return None

    def reason_to_merge(self, architecture: Architecture, on_gpu: bool) -> str | None:
        """Why vLLM would not run the whole adapter if it were sent as it is, if there is a reason."""
        if self._model.config.model_type in _WITHOUT_LORA:
            return f"it has no LoRA for {self._model.config.model_type} models"
        if architecture.expert_layers and not on_gpu:
            return "on a CPU it has no LoRA for a mixture of experts"
        if self._config.use_dora:
            return "it has no DoRA"
        if self.trains_embeddings:
            return "it does not load trained embeddings with an adapter"
        if self._config.modules_to_save or self._config.trainable_token_indices or self._config.bias != "none":
            return "it does not load an adapter that trains whole modules, rows or biases"
        if self._changes_base:
            return "this init_lora_weights changes the base weights"
        if self.rank > RANK_LIMITS[-1]:
            return f"it loads adapters up to rank {RANK_LIMITS[-1]}"
        in_text_model = {*text_model(self._model).modules(), self._model.get_output_embeddings()}
        for path, layer in self._layers.items():
            if layer not in in_text_model:
                return f"it would ignore the adapter on {path}, which is outside the text model"
            if not self._is_applied(path, layer, architecture):
                name = getattr(layer, "parameter_name", "weight")
                return f"it would not apply the adapter on {path.replace('.base_layer', '')}.{name}"
        return None

    def _is_applied(self, path: str, layer: Any, architecture: Architecture) -> bool:
        if isinstance(layer, lora.ParamWrapper):
            return architecture.kind in _WITH_LORA_ON_EXPERTS and self._has_both_projections(path)
        if path.endswith(".kv_b_proj"):  # 0.32 decodes with a copy of its base weight
            return False
        if path.endswith(".k_proj") and getattr(self._model.config.get_text_config(), "attention_k_eq_v", False):
            return False  # the keys are the values too, and it would adapt them only as keys
        return isinstance(layer, lora.Linear | lora.Embedding)

    def _has_both_projections(self, path: str) -> bool:
        """Whether these experts are adapted as vLLM assumes. It tells the two projections apart by their nesting."""
        outer = path.removesuffix(".base_layer")
        nested = [self._layers.get(outer), self._layers.get(f"{outer}.base_layer")]
        return [getattr(layer, "parameter_name", None) for layer in nested] == ["down_proj", "gate_up_proj"]
