"""Asks a server what it is, and names whatever would keep it from serving this run."""

import json
import shlex
from collections.abc import Awaitable
from contextlib import aclosing
from pathlib import Path
from typing import Any

from grpo.models.hardware import precision_of
from grpo.rollout.engines.delivery import LABEL_PREFIX
from grpo.rollout.engines.replica import Facts, Lost
from grpo.rollout.engines.vllm import extension
from grpo.rollout.engines.vllm.client import GENERATE, Client, Refused
from grpo.rollout.engines.vllm.plan import VllmPlan
from grpo.runtime.errors import UserError

NCCL_FLAG = ("--weight-transfer-config", '{"backend": "nccl"}')
EXPERT_LORA_FLAG = "--enable-mixed-moe-lora-format"
ROUTING_FLAG = "--enable-return-routed-experts"
BASE_UNCHANGED = "+adapter"  # ends a server's label for its weights, if all that it was sent is an adapter


async def check_attached(plan: VllmPlan) -> None:
    """Raises a `UserError` unless each server in `rollout.vllm.urls` is up and can serve this run."""
    for url in plan.config.urls:
        async with aclosing(Client(plan.config, url)) as server:
            try:
                if not await server.is_healthy():
                    raise Lost("/health is not answered with 200")
                await inspect_server(server, plan)
            except (Lost, Refused, json.JSONDecodeError, LookupError) as error:
                raise UserError(f"rollout.vllm.urls: no working vLLM server is at {url}: {error}") from None


async def inspect_server(server: Client, plan: VllmPlan) -> Facts:
    """Checks that a server was started as this run needs, and returns its facts.

    It also sets the client's `model` and `takes_seeds`.
    """
    try:
        base = json.loads(await server.get("/v1/models"))["data"][0]
    except Refused as refusal:
        if refusal.status == 401:
            raise UserError(f"The vLLM server at {server.url} wants its key: set VLLM_API_KEY.") from None
        raise
    server.model = base["id"]
    if plan.config.urls and plan.model and not any(_same_model(plan.model, base[key]) for key in ("id", "root")):
        raise UserError(
            f"The vLLM server at {server.url} serves {base['root']}, and this run trains {plan.model}. "
            f"If they are the same model, start it with --served-model-name {plan.model}."
        )
    missing = []
    if base["max_model_len"] < plan.context:
        missing.append(f"--max-model-len {plan.context} or more (it has {base['max_model_len']})")
    if plan.rope_switch and base["max_model_len"] > plan.rope_switch:
        missing.append(f"--max-model-len {plan.rope_switch} or less, past which LongRoPE changes the position encoding")
    if await _status(server.post(GENERATE)) in (403, 404):  # where it is on, an empty request is merely invalid
        missing.append("--enable-scale-out")
    if not await _has_route(server, "/metrics") or not await server.token_counters():
        missing.append("no --disable-log-stats, since its counters show a hang")
    if plan.delivery == "lora" and not await _has_route(server, "/v1/load_lora_adapter"):
        missing.append("VLLM_ALLOW_RUNTIME_LORA_UPDATING=1")
    if await _has_route(server, "/pause"):
        settings = json.loads(await server.get("/server_info?config_format=json"))["vllm_config"]
        is_on_gpu = settings["device_config"]["device"] != "cpu"
        # On a CPU, a seeded request whose prompt is split into chunks kills the engine.
        server.takes_seeds = is_on_gpu or not settings["scheduler_config"]["enable_chunked_prefill"]
        missing += _missing_flags(settings, plan)
    else:
        missing.append("VLLM_SERVER_DEV_MODE=1")
    if missing:
        raise UserError(f"The vLLM server at {server.url} must be started with: {'; '.join(missing)}.")
    if plan.delivery == "lora":
        await check_base_unchanged(server)
    version = json.loads(await server.get("/version"))["version"]
    return Facts(precision_of(settings["model_config"]["dtype"]), is_on_gpu, {"vllm": version})


async def check_base_unchanged(server: Client) -> None:
    """Refuses a server whose base weights an earlier run replaced. In half precision the probe might not notice."""
    label = json.loads(await server.get("/weight_info"))["weight_version"]
    if label.startswith(LABEL_PREFIX) and not label.endswith(BASE_UNCHANGED):
        raise UserError(
            f"The vLLM server at {server.url} holds the weights of an earlier run, and an adapter needs its base as "
            "published. Restart the server."
        )


def _missing_flags(settings: dict[str, Any], plan: VllmPlan) -> list[str]:
    """The flags that this run needs, and that a server with these settings was not started with."""
    missing = []
    model = settings["model_config"]
    rollout = plan.rollout
    truncates = rollout.top_k or rollout.top_p < 1
    wanted = plan.logprobs_mode
    # Raw log-probs are wanted at a temperature of 1, where processed ones differ only by top-k and top-p.
    is_equivalent = model["logprobs_mode"] == "processed_logprobs" and not truncates
    if model["logprobs_mode"] != wanted and not is_equivalent:
        missing.append(f"--logprobs-mode {wanted}")
    if rollout.stop_strings and model["skip_tokenizer_init"]:
        missing.append("a tokenizer, for rollout.stop_strings (no --tokens-only or --skip-tokenizer-init)")
    if plan.delivery == "lora" and (settings["lora_config"] or {}).get("max_lora_rank", 0) < plan.lora_rank:
        missing.append(f"--enable-lora --max-lora-rank {plan.lora_rank}")
    if plan.adapts_experts and not (settings["lora_config"] or {}).get("enable_mixed_moe_lora_format"):
        missing.append(EXPERT_LORA_FLAG)
    must_report_routing = plan.replays_routing and plan.config.routing_replay is True
    if must_report_routing and not settings["aux_output_config"]["enable_return_routed_experts"]:
        missing.append(ROUTING_FLAG)
    has_experts_on_cpu = plan.architecture.expert_layers and settings["device_config"]["device"] == "cpu"
    is_extended = settings["parallel_config"]["worker_extension_cls"] in (
        extension.CPU_EXPERTS,
        extension.SHARED_MEMORY,
    )
    if has_experts_on_cpu and not is_extended:
        missing.append(f"PYTHONPATH={extension.FOLDER} and --worker-extension-cls {extension.CPU_EXPERTS}")
    if plan.processor:
        missing += _missing_image_flags(model["multimodal_config"] or {}, plan)
    if plan.delivery == "nccl" and (settings["weight_transfer_config"] or {}).get("backend") != "nccl":
        missing.append(f"{shlex.join(NCCL_FLAG)} (or set rollout.vllm.delivery to files)")
    return missing


def _missing_image_flags(settings: dict[str, Any], plan: VllmPlan) -> list[str]:
    """The same for a run with images, from the server's multimodal settings."""
    missing = []
    if settings.get("language_model_only", True):
        missing.append("its vision tower (no --language-model-only)")
    elif not settings["mm_processor_cache_gb"]:
        missing.append("a cache for images (no --mm-processor-cache-gb 0)")
    ours = plan.processor.arguments if plan.processor and plan.config.urls else {}
    theirs = settings.get("mm_processor_kwargs") or {}
    if any(theirs.get(name) != value for name, value in ours.items()):
        missing.append(shlex.join(["--mm-processor-kwargs", json.dumps(ours)]))
    return missing


async def _has_route(server: Client, route: str) -> bool:
    """Whether the server has this route. One that takes only POST answers a GET with 405, not 404."""
    return await _status(server.get(route)) != 404


async def _status(reply: Awaitable[str]) -> int:
    try:
        await reply
    except Refused as refusal:
        return refusal.status
    return 200


def _same_model(ours: str, theirs: str) -> bool:
    return ours.lower() == theirs.lower() or Path(ours).resolve() == Path(theirs).resolve()
