"""Decides whether the servers are asked for their choice of experts."""

import os
import re

from grpo.rollout.config import VllmConfig
from grpo.rollout.engines.vllm.architecture import Architecture

# vLLM builds these from its common layer of experts, which records its choices. It fails to start if asked of others.
_REPORT_ROUTING = (
    "deepseek_v3",
    "gemma4_text",
    "glm4_moe",
    "gpt_oss",
    "granitemoehybrid",
    "mixtral",
    "olmoe",
    "qwen2_moe",
    "qwen3_5_moe_text",
    "qwen3_moe",
    "qwen3_next",
    "qwen3_vl_moe_text",
)
# So it may with any of these arguments.
_AGAINST_ROUTING = re.compile(
    r"--(no-enable-prefix-caching|pipeline-parallel|\w+-context-parallel|kv-transfer|speculative|moe-backend|config)"
    r"|--(quantization|model-impl)|-(pp|dcp|pcp|sc|q)\b"
)


def replays_routing(config: VllmConfig, architecture: Architecture, on_gpu: bool) -> bool:
    """Whether the servers' choice of experts is asked for. A server of the user's gives it if it was started to."""
    if not architecture.expert_layers:
        return False
    if config.routing_replay != "auto":
        return config.routing_replay
    if config.urls:
        return True
    is_ruled_out = any(_AGAINST_ROUTING.match(word.replace("_", "-")) for word in config.extra_args)
    has_older_runner = os.environ.get("VLLM_USE_V2_MODEL_RUNNER") == "0"
    return on_gpu and architecture.kind in _REPORT_ROUTING and not (is_ruled_out or has_older_runner)
