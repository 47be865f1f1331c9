"""What LoRA adapts: the default layers, or those that `lora.target_modules` names. The model need have no weights."""

import re
from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from grpo.models.architectures import head_modules
from grpo.models.experts.modules import expert_matrices, routers

_ALL_LINEAR = "all-linear"
_WITHOUT_OUT_PROJ = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")  # PEFT refuses it on these types


def default_targets(model: Any, towers: Sequence[nn.Module] = ()) -> dict[str, Any]:
    """Arguments of PEFT's `LoraConfig` that adapt the linear layers and experts of the text model and of `towers`.

    They leave out the head, the routers, and the layers that an adapter would not reach.
    """
    paths = {module: path for path, module in model.named_modules()}
    inside = {module for root in _roots(model, towers) for module in root.modules()}
    head = {module for part in head_modules(model).values() for module in part.modules()}
    linear = {module for module in paths if isinstance(module, nn.Linear | Conv1D) and module not in head}
    adapted = (linear & inside) - _left_alone(model)
    all_matrices = list(expert_matrices(model))
    matrices = [name for name in all_matrices if model.get_submodule(name.rpartition(".")[0]) in inside]
    if adapted == linear and not matrices:
        return {"target_modules": _ALL_LINEAR}

    others = [paths[module] for module in inside - adapted]
    return {
        "target_modules": _endings([paths[module] for module in adapted], others),
        "target_parameters": _endings(matrices, [name for name in all_matrices if name not in matrices]) or None,
    }


def named_targets(model: Any, names: Sequence[str]) -> dict[str, Any]:
    """Arguments of PEFT's `LoraConfig` that adapt these. Fused experts' projections are parameters, and not modules."""
    if list(names) == [_ALL_LINEAR]:
        return {"target_modules": _ALL_LINEAR}
    modules = [path for path, _ in model.named_modules()]
    matrices = list(expert_matrices(model))
    parameters = [name for name in names if _matches(name, matrices) and not _matches(name, modules)]
    return {
        "target_modules": [name for name in names if name not in parameters],
        "target_parameters": parameters or None,
    }


def outside_pattern(model: Any, towers: Sequence[nn.Module]) -> str | None:
    """PEFT's `exclude_modules` for the parts of a multimodal model beside its text model, its head and `towers`."""
    roots = _roots(model, towers)
    if model in roots:
        return None
    roots += head_modules(model).values()
    paths = [re.escape(path) for path, module in model.named_modules() if module in roots]
    return rf"(?!({'|'.join(paths)})(\.|$)).*"


def _roots(model: Any, towers: Sequence[nn.Module]) -> list[nn.Module]:
    is_text_only = model.config.get_text_config() is model.config
    return [model] if is_text_only else [model.get_decoder(), *towers]


def _left_alone(model: Any) -> set[nn.Module]:
    """The routers' layers, and others that the model does not call as linear layers or PEFT does not take."""
    left = {module for router in routers(model) for module in router.modules()}
    for parent in model.modules():
        if type(parent).__name__.endswith("GroupedLinear"):  # its weight is several matrices, as in DeepSeek-V4
            left.add(parent)
        children = dict(parent.named_children())
        if "x_proj" in children and "dt_proj" in children:
            left.add(children["dt_proj"])  # the mixer reads its weight
        if "out_proj" in children and model.config.model_type in _WITHOUT_OUT_PROJ:
            left.add(children["out_proj"])
    return left


def _endings(paths: Sequence[str], others: Sequence[str]) -> list[str]:
    """Short endings that match all of `paths` and none of `others`.

    Each names its parent, unless that is a numbered layer. PEFT takes a bare `gate_proj` to mean some models' experts
    too, and doubles their rank.
    """
    taken = {ending for other in others for ending in _all_endings(other)}
    chosen = set()
    for path in paths:
        shortest = 0 if re.search(r"layers\.\d+\.\w+$", path) else 1
        free = [ending for ending in _all_endings(path)[shortest:] if ending not in taken]
        chosen.add(free[0] if free else path)
    return sorted(chosen)


def _all_endings(path: str) -> list[str]:
    """The last part of a dotted path, its last two, and so on."""
    parts = path.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts)))]


def _matches(name: str, paths: Sequence[str]) -> bool:
    return any(path == name or path.endswith(f".{name}") for path in paths)
