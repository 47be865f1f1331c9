"""DeepSpeed ZeRO."""

import copy
import math
import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Any

import deepspeed
import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor

from grpo.learner.config import LearnerSettings
from grpo.learner.launch import Launch
from grpo.learner.placement import Placement
from grpo.learner.sharding.initial import InitialWeights
from grpo.learner.sharding.interface import Sharding, make_optimizer
from grpo.learner.sharding.limits import check_not_quantized, check_shardable
from grpo.models.packing import MicroBatch
from grpo.models.policy import Policy
from grpo.models.rounding import round_into
from grpo.models.scores import Scores
from grpo.models.vision.tower import tower_weights
from grpo.models.weights import EmptyPolicy, Named, note_whole_shape, whole_shape
from grpo.records import Sample
from grpo.runtime.errors import UserError

_MOMENTS = ("exp_avg", "exp_avg_sq")
_LEAST_BUFFER = 2**20


def before_joining() -> None:
    """Adjusts DeepSpeed before it makes the process group."""
    # Only inference uses this operator, which would take a compiler and two minutes to build.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # DeepSpeed's own calls, which would be reported at every step and which a user cannot change.
    warnings.filterwarnings("ignore", ".*(all_gather_into_tensor|reduce_scatter_tensor).* deprecated", FutureWarning)
    if dist.is_initialized():  # the user's script has joined the ranks already, as making TRL's config does
        deepspeed.init_distributed(dist.get_backend())


def configure(accelerator: Accelerator, config: LearnerSettings, precision: str) -> int:
    """Completes the launcher's DeepSpeed settings with the run's, and returns the stage."""
    plugin = accelerator.state.deepspeed_plugin
    settings = plugin.deepspeed_config
    stage = plugin.zero_stage
    as_launched = vars(plugin).setdefault("as_launched", copy.deepcopy(settings))  # a second trainer starts afresh
    settings.clear()
    settings.update(copy.deepcopy(as_launched))
    if stage not in (1, 2, 3):
        raise UserError(f"DeepSpeed's zero_stage is {stage}. Use 1, 2 or 3, or launch without DeepSpeed.")
    asked = os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", str(stage))
    if asked != str(stage):
        raise UserError(f"The launcher asks for ZeRO-{asked}, and Accelerate has ZeRO-{stage}.")
    is_bf16 = precision == "bf16"
    is_fp16 = precision == "fp16"
    limit = config.optim.max_grad_norm
    allowed = {
        "gradient_accumulation_steps": ((1,), "a step is one batch; set rollout.prompts_per_step"),
        "gradient_clipping": ((limit,), f"optim.max_grad_norm is {limit:g}"),
        "bf16.enabled": ((False, is_bf16), f"precision is {precision}"),
        "fp16.enabled": ((False, is_fp16), f"precision is {precision}"),
        "optimizer": ((), "`optim` sets it"),
        "scheduler": ((), "`optim` sets it"),
        "zero_optimization.offload_optimizer.device": (("none", "cpu"), "only `cpu` is supported"),
        "zero_optimization.offload_param.device": (("none",), "only the optimizer can be offloaded"),
    }
    for key, (values, reason) in allowed.items():
        value = plugin.get_value(key)
        if value not in (None, "auto", *values):
            raise UserError(f"The launcher's DeepSpeed settings have {key} = {value}, but {reason}. Leave it out.")
    settings.update(
        train_batch_size=accelerator.num_processes,
        train_micro_batch_size_per_gpu=1,
        gradient_accumulation_steps=1,
        managed_gradient_accumulation=False,  # gradients add up until `step`, however many passes that takes
        gradient_clipping=limit,
        bf16={"enabled": is_bf16, "check_grad_overflow": True},
        fp16={"enabled": is_fp16, "loss_scale": 1},  # the learner sets the scale
        data_types={"grad_accum_dtype": "fp32"},
        communication_data_type="fp32",
        zero_force_ds_cpu_optimizer=False,  # torch's fused Adam needs no compiler
    )
    if stage == 1:  # its one reduction is then in `step`, with nothing to overlap
        settings["zero_optimization"]["overlap_comm"] = False
    if stage == 3:  # it would take the hooks off the experts of Qwen and Mixtral, which our check calls alone
        settings["zero_optimization"].setdefault("leaf_module", {}).setdefault("classes", [])
    if is_fp16 and accelerator.device.type == "cpu":  # DeepSpeed asks for instructions that torch can do without
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    return stage


def _buffer_sizes(policy: Policy) -> dict[str, int]:
    """ZeRO-3's limits, in elements, for about a layer at a time. Its own would keep a model of 1B gathered."""
    lists = [module for module in policy.modules() if isinstance(module, torch.nn.ModuleList)]
    sizes = [sum(map(Tensor.numel, layer.parameters())) for layers in lists for layer in layers.children()]
    layer = max([_LEAST_BUFFER, *sizes])
    return {
        "reduce_bucket_size": min(layer, 5 * 10**8),
        "stage3_prefetch_bucket_size": min(layer, 5 * 10**7),
        "stage3_max_reuse_distance": min(layer, 10**9),
    }


def _zeros_like(master: Tensor) -> Tensor:
    """On a host they take memory only once they are written, and so leave room for the check at start-up."""
    return torch.from_numpy(np.zeros(master.shape, np.float32)) if master.is_cpu else torch.zeros_like(master)


class Zero(Sharding):
    """ZeRO stages 1 and 2: every rank has the policy, and a shard of the fp32 masters and of Adam's state.

    DeepSpeed rounds the masters to nearest after an update, so each rank then rounds its shard again, without bias.
    """

    is_replicated = False
    libraries = ("deepspeed",)

    def __init__(self, policy: Policy, config: LearnerSettings, launch: Launch) -> None:
        check_not_quantized(policy, "DeepSpeed")
        accelerator = launch.accelerator
        self._accelerator = accelerator
        self.zero_stage = accelerator.state.deepspeed_plugin.zero_stage
        self.name = f"ZeRO-{self.zero_stage}"
        self._is_half = policy.compute_dtype != torch.float32
        super().__init__(policy, config, launch)
        initial = InitialWeights(policy, accelerator.device)
        for weight in (self.trained | self.frozen).values():  # DeepSpeed wants one dtype
            if weight.is_floating_point():
                weight.data = weight.data.to(policy.compute_dtype)
        self._empty = EmptyPolicy(policy)
        for name, weight in self.trained.items():  # a host gives these no pages, and the masters are read below
            weight.data = torch.empty(initial.shape(name), dtype=weight.dtype)
        self.optimizer = make_optimizer(self.trained, config.optim)
        self._place(initial)
        self.module = accelerator.prepare(policy, self.optimizer)[0]
        # DeepSpeed makes a group of its own, with torch's default timeout.
        self.module.data_parallel_group.set_timeout(timedelta(seconds=config.ddp_timeout))
        self._names = {id(weight): name for name, weight in policy.named_parameters()}
        for master in self._flat_masters():  # Adam would make them at its first update, too late for a resume
            moments = {key: _zeros_like(master) for key in _MOMENTS}
            self.optimizer.state[master] = {"step": master.new_zeros(()), **moments}
        if not self.is_sharded:
            self.module.optimizer._lazy_init_hp_params_optimizer_state()
            self._shards = self._ranks.all_gather(self._own_shard())
        for name in self.trained:
            initial.move_into(self._fragment(name), name, self.span(name).start)
        self.write_policy()

    @classmethod
    def check(cls, config: LearnerSettings) -> None:
        check_shardable(config, "DeepSpeed")

    @classmethod
    def placement(cls, launch: Launch) -> Placement:
        plugin = launch.accelerator.state.deepspeed_plugin
        placement = super().placement(launch)
        if plugin.zero_stage == 2:
            placement = replace(placement, gradient=1 / launch.ranks.count)
        if plugin.get_value("zero_optimization.offload_optimizer.device") == "cpu":
            placement = replace(placement, state=0)
        return placement

    @property
    def gradient_bytes(self) -> int:
        """An allowance for this rank's share of them, and for DeepSpeed's buckets."""
        return 3 * sum(weight.nbytes for weight in self.trained.values()) // 2

    def backward(self, loss: Tensor, scale: float = 1.0) -> None:
        if self.policy.compute_dtype == torch.float16:
            self.module.optimizer.override_loss_scale(scale)
        self.module.backward(loss * self._ranks.count)  # DeepSpeed takes the mean over the ranks

    def discard_gradient(self) -> None:
        """DeepSpeed has no call for this, but it drops a gradient that is not finite."""
        sample = Sample(np.zeros(2, np.int32), np.array([False, True]))
        with self.policy.running():
            self.backward(self.module(MicroBatch([], [sample])).logprobs.sum() * math.nan)
        deepspeed.logger.disabled = True  # it would report an overflow
        try:
            self.module.step()
        finally:
            deepspeed.logger.disabled = False

    def update(self) -> float:
        self.module.step()
        if not self.module.was_step_applied():
            return math.inf
        if self._is_half:
            self.write_policy()
        return float(self.module.get_global_grad_norm())

    def empty_policy(self) -> Policy:
        return self._empty.copy()

    def span(self, name: str) -> range:
        own = self._shards[self._ranks.rank].get(name, slice(0, 0))
        return range(own.start, own.stop)

    def saved(self, name: str) -> tuple[Tensor, Named]:
        step = next(iter(self.optimizer.state.values()))["step"]
        return self._fragment(name), {"step": step, **{key: self._fragment(name, key) for key in _MOMENTS}}

    def restore(self, name: str, master: Tensor, moments: Named) -> None:
        self._fragment(name).copy_(master)
        if moments:
            for key in _MOMENTS:
                self._fragment(name, key).copy_(moments[key])
            for state in self.optimizer.state.values():
                state["step"].copy_(moments["step"])

    def write_policy(self) -> None:
        """Each rank rounds its masters into the policy, and sends the result to the others."""
        for name, span in self._shards[self._ranks.rank].items():
            round_into(self.trained[name].detach().view(-1)[span], self._fragment(name), name, span.start)
        pending = [
            dist.broadcast(self.trained[name].detach().view(-1)[span], rank, async_op=True)
            for rank, shard in enumerate(self._shards)
            for name, span in shard.items()
        ]
        for work in pending:
            work.wait()

    def clear_optimizer(self) -> None:
        """In place, since DeepSpeed holds views of the moments."""
        for state in self.optimizer.state.values():
            for value in state.values():
                value.zero_()

    def _place(self, initial: InitialWeights) -> None:
        """Puts the frozen weights on the device, and makes room there for the trained ones."""
        for name, weight in self.frozen.items():
            weight.data = initial.whole(name, weight.dtype)
        for weight in self.trained.values():
            weight.data = torch.empty_like(weight, device=self._accelerator.device)

    def _flat_masters(self) -> list[Tensor]:
        return [master for group in self.optimizer.param_groups for master in group["params"]]

    def _own_shard(self) -> dict[str, slice]:
        """The elements of each flattened weight whose masters this rank has."""
        shard = {}
        for name, weight in self.trained.items():
            mapping = weight._hp_mapping  # type: ignore[attr-defined]
            if mapping is not None:
                address = mapping.lp_fragment_address
                shard[name] = slice(address.start, address.start + address.numel)
        return shard

    def _fragment(self, name: str, moment: str | None = None) -> Tensor:
        """A view of this rank's span of a master, or of one of its moments."""
        mapping = self.trained[name]._hp_mapping  # type: ignore[attr-defined]
        return torch.empty(0) if mapping is None else mapping.get_hp_fragment(moment).detach()


class Zero3(Zero):
    """ZeRO stage 3: a rank holds a slice of each weight, in `ds_tensor`, and every forward pass needs all the ranks."""

    is_sharded = True

    def gather(self, weights: Mapping[str, Tensor]) -> Named:
        names = {key: self._names[id(weight)] for key, weight in weights.items() if id(weight) in self._names}
        return {**super().gather(weights), **self._ranks.call(self._gather, names)}

    def logprobs(self, sample: Sample, temperature: float) -> Tensor:
        return self._ranks.call(self._logprobs, sample, temperature)

    def are_finite(self) -> bool:
        return self._ranks.call(self._are_finite)

    def span(self, name: str) -> range:
        weight: Any = self.policy.get_parameter(name)
        size = weight.ds_tensor.numel()
        start = size * self._ranks.rank
        return range(math.prod(whole_shape(weight)))[start : start + size]

    def write_policy(self) -> None:
        self.module.optimizer.empty_partition_cache()  # an update leaves the small weights gathered
        for name, part in self._slices().items():
            span = self.span(name)
            if span:
                round_into(part[: len(span)], self._fragment(name), name, span.start)

    def keep_reference(self) -> None:
        self._reference = {name: part.clone() for name, part in self._slices().items()}

    def reference_scores(self, batch: MicroBatch, **options: Any) -> Scores:
        self._swap_reference()
        try:
            return self.policy(batch, **options)
        finally:
            self._swap_reference()

    def _place(self, initial: InitialWeights) -> None:
        """A tensor at a time: left to itself, DeepSpeed would first move the whole model to the device."""
        tower = set(tower_weights(self.policy.model) if self.policy.vision else [])
        for name, weight in self.frozen.items():
            if weight in tower:
                weight.data = initial.whole(name, weight.dtype)
            else:
                weight.data = torch.empty(initial.shape(name), dtype=weight.dtype)
        for weight in self.policy.parameters():
            note_whole_shape(weight, weight.shape)
        if self.policy.vision:  # the ranks have other images, so they cannot gather a sharded tower in step
            self.policy.vision.copy_tower(self._accelerator.device)
        settings = self._accelerator.state.deepspeed_plugin.deepspeed_config
        for key, size in _buffer_sizes(self.policy).items():
            settings["zero_optimization"].setdefault(key, size)
        decided = {key: value for key, value in settings["zero_optimization"].items() if value != "auto"}
        deepspeed.zero.Init(self.policy, config_dict_or_path={**settings, "zero_optimization": decided})
        for name, weight in self.frozen.items():
            if weight not in tower:
                span = self.span(name)
                initial.move_into(weight.ds_tensor[: len(span)], name, span.start)  # type: ignore[attr-defined]

    def _flat_masters(self) -> list[Tensor]:
        return self.module.optimizer.fp32_partitioned_groups_flat

    def _fragment(self, name: str, moment: str | None = None) -> Tensor:
        """DeepSpeed's own getter would copy an offloaded one to the device."""
        optimizer = self.module.optimizer
        group, offset, _ = optimizer.grad_position[optimizer.get_param_id(self.trained[name])]
        masters = self._flat_masters()[group]
        flat = self.optimizer.state[masters][moment] if moment else masters
        return flat.detach().narrow(0, offset, len(self.span(name)))

    def _slices(self) -> Named:
        return {name: weight.ds_tensor for name, weight in self.trained.items()}  # type: ignore[attr-defined]

    def _swap_reference(self) -> None:
        self.module.optimizer.empty_partition_cache()  # small weights stay gathered between passes
        for name, part in self._slices().items():
            own = part.data
            part.data = self._reference[name]
            self._reference[name] = own

    def _gather(self, names: dict[str, str]) -> Named:
        self.module.optimizer.empty_partition_cache()  # a pass with no backward half leaves prefetches in flight
        weights = {key: self.policy.get_parameter(name) for key, name in names.items()}
        with deepspeed.zero.GatheredParameters(list(weights.values())):
            return {key: weight.detach() for key, weight in weights.items()}  # these outlive the block

    def _logprobs(self, sample: Sample, temperature: float) -> Tensor:
        return super().logprobs(sample, temperature)

    def _are_finite(self) -> bool:
        return all(self._ranks.all_gather(all(master.sum().isfinite() for master in self._flat_masters())))
