"""PyTorch's FSDP2, with a unit for each decoder layer and one for the rest."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.utils._pytree import tree_leaves
from transformers.modeling_layers import GradientCheckpointingLayer

from grpo.learner.config import LearnerSettings
from grpo.learner.launch import Launch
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
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError


class Fsdp(Sharding):
    """A rank holds some rows of each weight, and every pass needs all the ranks.

    FSDP's sharded parameters are the fp32 masters, so the gradient is summed in fp32. Its own cast to half precision
    would round to nearest. So through its all-gather extension it gathers `_shards`, which are rounded without bias.

    Between passes the policy has its own parameters back, empty and with their shapes noted, as under ZeRO-3. A frozen
    vision tower stays whole, since the ranks have other images and could not gather it in step.
    """

    name = "FSDP2"
    is_replicated = False
    is_sharded = True

    def __init__(self, policy: Policy, config: LearnerSettings, launch: Launch) -> None:
        check_not_quantized(policy, self.name)
        _check_no_trained_scalars(policy)
        super().__init__(policy, config, launch)
        self.module = policy
        self._device = launch.device
        self._max_grad_norm = config.optim.max_grad_norm or math.inf
        self._loss_scale = 1.0
        self._names = {id(weight): name for name, weight in policy.named_parameters()}
        self._slots = _slots(policy.modules())  # where each of the policy's own parameters belongs
        self._sharded: Named = {}  # FSDP's parameters, which get the gradient
        self._masters: Named = {}  # this rank's rows of those that are trained, flat
        self._shards: Named = {}  # this rank's rows in the policy's precision, flat; in fp32, the masters themselves
        self._used: set[str] = set()  # the weights that this rank's passes gave a gradient
        self._unit_sizes: list[tuple[int, int]] = []  # the bytes that each unit gathers, and its trained elements
        self._is_reference_gathered = False

        whole = {*tower_weights(policy.model), *(weight for weight in policy.parameters() if not weight.ndim)}
        self._units: list[Any] = [*_layers(policy, whole), policy]
        if len(self._units) == 1 and not self._ranks.rank:
            warn("This model does not mark its layers, so FSDP2 gathers all of it for each pass.")
        initial = InitialWeights(policy, self._device)
        self._empty = EmptyPolicy(policy)
        for name, weight in self.frozen.items():
            if weight in whole:
                weight.data = initial.whole(name, weight.dtype)
        mesh = DeviceMesh.from_group(cast(dist.ProcessGroup, dist.group.WORLD), self._device.type)
        for unit in self._units:
            self._shard(unit, mesh, initial, whole)
        self._start()
        self._optimized = {name: self._rows(name, master) for name, master in self._masters.items()}
        self.optimizer = make_optimizer(self._optimized, config.optim)
        self.write_policy()

    @classmethod
    def check(cls, config: LearnerSettings) -> None:
        check_shardable(config, cls.name)

    @property
    def gradient_bytes(self) -> int:
        """This rank's share, and what a pass gathers and reduces.

        That is the root and two layers, each gathered with a buffer of its size. A whole fp32 gradient has one too.
        """
        *layers, root = [2 * gathered + 8 * trained for gathered, trained in self._unit_sizes]
        return sum(master.nbytes for master in self._masters.values()) + root + 2 * max(layers, default=0)

    @property
    def optimizer_bytes_to_come(self) -> int:
        return 0 if self.optimizer.state else 2 * sum(master.nbytes for master in self._masters.values())

    def backward(self, loss: Tensor, scale: float = 1.0) -> None:
        self._loss_scale = scale
        (loss * scale).backward()
        self._release()

    def discard_gradient(self) -> None:
        self._used.clear()
        for weight in (*self._sharded.values(), *self._optimized.values()):
            weight.grad = None

    def update(self) -> float:
        """A weight that no rank used gets no gradient, so that Adam passes over it as it would in one process."""
        used = set().union(*self._ranks.all_gather(self._used))
        try:
            for name in used:
                gradient: Any = self._sharded[name].grad
                self._optimized[name].grad = gradient.to_local()
            norm = self._clip([weight.grad for weight in self._optimized.values() if weight.grad is not None])
            if math.isfinite(norm):
                self.optimizer.step()
                self.write_policy()
        finally:
            self.discard_gradient()
        return norm

    def span(self, name: str) -> range:
        shape = whole_shape(self._weight(name))
        size = self._padded_size(shape)
        return range(math.prod(shape))[size * self._ranks.rank :][:size]

    def saved(self, name: str) -> tuple[Tensor, Named]:
        state = self.optimizer.state.get(self._optimized[name], {})
        return self._masters[name], {key: value if key == "step" else value.view(-1) for key, value in state.items()}

    def restore(self, name: str, master: Tensor, moments: Named) -> None:
        self._masters[name].copy_(master)
        if moments:
            state = {key: value.to(self._device) for key, value in moments.items()}
            self.optimizer.state[self._optimized[name]] = {
                key: value if key == "step" else self._rows(name, value) for key, value in state.items()
            }

    def write_policy(self) -> None:
        self._release()
        for name, master in self._masters.items():
            if self._shards[name] is not master:
                round_into(self._shards[name], master, name, self.span(name).start)

    def keep_reference(self) -> None:
        self._reference = {name: self._shards[name].clone() for name in self.trained}

    def reference_scores(self, batch: MicroBatch, **options: Any) -> Scores:
        self._release()
        self._is_reference_gathered = True
        try:
            return self.policy(batch, **options)
        finally:
            self._is_reference_gathered = False

    def gather(self, weights: Mapping[str, Tensor]) -> Named:
        names = {key: self._names.get(id(weight), "") for key, weight in weights.items()}
        sharded = {key: name for key, name in names.items() if name in self._shards}
        return {**super().gather(weights), **self._ranks.call(self._gather, sharded)}

    def logprobs(self, sample: Sample, temperature: float) -> Tensor:
        return self._ranks.call(self._logprobs, sample, temperature)

    def are_finite(self) -> bool:
        return self._ranks.call(self._are_finite)

    def empty_policy(self) -> Policy:
        return self._empty.copy()

    def _shard(self, unit: Any, mesh: DeviceMesh, initial: InitialWeights, whole: set[nn.Parameter]) -> None:
        """Makes the module a unit, with those of its weights that no unit has yet, and reads this rank's rows."""
        names = [self._names[id(weight)] for weight in unit.parameters() if id(weight) in self._names]
        names = [name for name in names if self._weight(name) not in whole]
        for name in names:
            weight = self._weight(name)
            note_whole_shape(weight, initial.shape(name))
            dtype = torch.float32 if weight.requires_grad else weight.dtype
            blank = torch.empty(initial.shape(name), dtype=dtype, device=self._device)  # a host gives it no pages
            self._put(name, nn.Parameter(blank, weight.requires_grad))
        fully_shard(unit, mesh=mesh, reshard_after_forward=True, ignored_params=whole)
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        for name in names:
            weight = self._weight(name)
            sharded: Any = self._present(name)
            local = sharded._local_tensor
            local.fsdp_pre_all_gather = partial(self._to_gather, name)
            local.fsdp_post_all_gather = _as_gathered
            flat = local.detach().view(-1)
            initial.move_into(flat, name, self.span(name).start)
            self._shards[name] = flat if flat.dtype == weight.dtype else torch.empty_like(flat, dtype=weight.dtype)
            if weight.requires_grad:
                self._sharded[name] = sharded
                self._masters[name] = flat
        trained = [name for name in names if name in self.trained]
        unit.register_forward_hook(partial(self._after_forward, trained), prepend=True)
        sizes = {name: math.prod(whole_shape(self._weight(name))) for name in names}
        gathered = sum(size * self._weight(name).itemsize for name, size in sizes.items())
        self._unit_sizes.append((gathered, sum(sizes[name] for name in trained)))

    def _start(self) -> None:
        """FSDP finishes its set-up in the first call of its root, and must find its own parameters there."""
        policy: Any = self.policy
        policy.do_nothing = lambda _: None  # torch 2.11 fails on a call with no argument
        register_fsdp_forward_method(policy, "do_nothing")
        policy.do_nothing(None)
        del policy.do_nothing
        policy.register_forward_hook(lambda *_: self._release(), always_call=True)
        for layer in self._units[:-1]:  # the check at start-up calls a layer's experts alone
            for experts in {one.experts for one in policy.experts.layers}.intersection(layer.modules()):
                experts.register_forward_pre_hook(lambda *_, layer=layer: layer.unshard())

    def _to_gather(self, name: str, _mesh: DeviceMesh) -> tuple[tuple[Tensor], None]:
        return (self._padded(name, self._is_reference_gathered),), None

    def _after_forward(self, names: list[str], _unit: nn.Module, _arguments: Any, output: Any) -> None:
        """Readies a unit's gathered weights, which FSDP makes at its first pass, for the backward pass."""
        if not torch.is_grad_enabled():
            return
        weights = [self._present(name) for name in names]
        for name, weight in zip(names, weights, strict=True):
            if not weight._post_accumulate_grad_hooks:
                weight.grad_dtype = torch.float32  # the head's chunks, and tied embeddings, add up in it
                weight.register_post_accumulate_grad_hook(lambda _, name=name: self._used.add(name))
        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(lambda _: _start_gradients(weights))

    def _release(self) -> None:
        """Frees whatever is gathered, and gives the policy its own parameters back."""
        for unit in self._units:
            unit.reshard()
        for name in self._shards:
            self._put(name, self._weight(name))

    def _clip(self, gradients: list[Tensor]) -> float:
        """Takes the loss scale out of this rank's gradients, and clips them. Returns the whole gradient's norm."""
        gradients = [gradient for gradient in gradients if gradient.numel()]
        squares = torch.zeros((), dtype=torch.float64, device=self._device)
        if gradients:
            if self._loss_scale != 1:
                torch._foreach_div_(gradients, self._loss_scale)
            squares += torch.nn.utils.get_total_norm(gradients).double().square()
        dist.all_reduce(squares)
        norm = squares.sqrt().item()
        factor = self._max_grad_norm / (norm + 1e-6)  # as in `clip_grad_norm_`
        if gradients and factor < 1:
            torch._foreach_mul_(gradients, factor)
        return norm

    def _gather(self, names: dict[str, str]) -> Named:
        gathered = {}
        for key, name in names.items():
            shape = whole_shape(self._weight(name))
            own = self._padded(name)
            parts = own.new_empty(self._ranks.count, len(own))
            dist.all_gather(list(parts), own)
            gathered[key] = parts.view(-1)[: math.prod(shape)].view(shape)
        return gathered

    def _logprobs(self, sample: Sample, temperature: float) -> Tensor:
        return super().logprobs(sample, temperature)

    def _are_finite(self) -> bool:
        sums = torch.stack([master.sum() for master in self._masters.values()])
        return all(self._ranks.all_gather(bool(sums.isfinite().all())))

    def _padded_size(self, shape: tuple[int, ...]) -> int:
        """FSDP gives each rank as many rows. The last ranks' may be padding."""
        return math.ceil(shape[0] / self._ranks.count) * math.prod(shape[1:])

    def _padded(self, name: str, of_reference: bool = False) -> Tensor:
        shard = self._reference[name] if of_reference and name in self._reference else self._shards[name]
        missing = self._padded_size(whole_shape(self._weight(name))) - len(shard)
        return nn.functional.pad(shard, (0, missing)) if missing else shard

    def _rows(self, name: str, flat: Tensor) -> Tensor:
        """A view of a flat shard with the weight's dimensions."""
        shape = whole_shape(self._weight(name))
        return flat.view(len(flat) // math.prod(shape[1:]), *shape[1:])

    def _weight(self, name: str) -> Tensor:
        """The policy's own parameter."""
        return self.trained[name] if name in self.trained else self.frozen[name]

    def _present(self, name: str) -> Tensor:
        """What stands in the place of the policy's own parameter."""
        module, attribute = self._slots[id(self._weight(name))][0]
        return module._parameters[attribute]

    def _put(self, name: str, parameter: Tensor) -> None:
        for module, attribute in self._slots[id(self._weight(name))]:
            module._parameters[attribute] = parameter


def _as_gathered(gathered: tuple[Tensor], _metadata: None, _dtype: torch.dtype, out: Tensor | None = None) -> Any:
    """The weight is the gathered tensor itself. FSDP passes `out`, a view of it, once it knows that."""
    return (gathered[0], ()) if out is None else None


def _start_gradients(weights: list[Tensor]) -> None:
    """FSDP reduces the gradients that a rank has, and ranks would differ where one gave an expert no token."""
    for weight in weights:
        if weight.grad is None:
            weight.grad = torch.zeros(weight.shape, dtype=torch.float32, device=weight.device)


def _slots(modules: Iterable[nn.Module]) -> dict[int, list[tuple[Any, str]]]:
    """For the id of each parameter, the modules that have it, and its name in each."""
    slots: dict[int, list[tuple[Any, str]]] = {}
    for module in modules:
        for attribute, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            slots.setdefault(id(weight), []).append((module, attribute))
    return slots


def _layers(policy: Policy, whole: set[nn.Parameter]) -> list[nn.Module]:
    """The outermost layers that the model marks. One that shares a weight with another module is left to the root."""
    marked = policy.language_model._no_split_modules or ()

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))

    everywhere = uses(policy)

    def layers_in(module: nn.Module, is_listed: bool = False) -> list[nn.Module]:
        is_layer = isinstance(module, GradientCheckpointingLayer) or (is_listed and type(module).__name__ in marked)
        if not is_layer:
            return [one for child in module.children() for one in layers_in(child, isinstance(module, nn.ModuleList))]
        is_apart = all(everywhere[weight] == count for weight, count in uses(module).items())
        return [module] if is_apart and not whole.issuperset(module.parameters()) else []

    return layers_in(policy)


def _check_no_trained_scalars(policy: Policy) -> None:
    for name, weight in policy.named_parameters():
        if weight.requires_grad and not weight.ndim:
            raise UserError(f"FSDP2 cannot shard {name}, which is one number. Train an adapter, or use ZeRO.")
