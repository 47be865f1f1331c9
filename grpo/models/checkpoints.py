"""Reads a stored policy to measure or export: a model, an adapter, one of our checkpoints, or a run folder.

A checkpoint's description of its model, which that needs, is written and checked here too.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from transformers import CONFIG_MAPPING, GenerationConfig

from grpo.models.adapters import stored_adapter
from grpo.models.architectures import CLASSIFIER_SUFFIX, auto_class
from grpo.models.classifier_source import inspect_any_model, inspect_as_classifier
from grpo.models.config import LoadingConfig
from grpo.models.hardware import DTYPES, Precision, precision_of
from grpo.models.inspection import inspect_model, not_a_language_model
from grpo.models.loading import load_model
from grpo.models.policy import Policy
from grpo.models.precision import cast_model, policy_dtypes
from grpo.models.quantization import check_bitsandbytes, choose_quantization, quantization_of, quantized_layers
from grpo.models.rounding import round_into, rounded
from grpo.models.source import ModelSource
from grpo.models.stops import generation_config_as_trained
from grpo.models.tokenizer import load_tokenizer
from grpo.models.vision.loading import has_processor, read_processor, with_settings
from grpo.models.vision.processor import Processor
from grpo.models.vision.tower import tower_modules
from grpo.runtime.checkpoint import Checkpoints, read_checkpoint
from grpo.runtime.config import read_yaml
from grpo.runtime.errors import UserError
from grpo.runtime.run_folder import RunFolder

_ROUNDING = 2**-7  # what loading in another precision can change
# What changes the meaning of trained weights, and not their shapes.
_DEFINING = {
    "adapter": ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora"),
    "quantization": ("load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant"),
}


def describe_model(model: Any, tokenizer: Any, processor: Processor | None = None) -> dict[str, Any]:
    """What a checkpoint needs, beside its config and weights, to be a model again. Python may have given any of it."""
    adapter = getattr(model, "active_peft_config", None)
    generation = getattr(model, "generation_config", None)
    description = {
        "config": model.config.to_dict(),
        "generation_config": generation.to_diff_dict() if generation else None,
        "rows": model.config.get_text_config().vocab_size,
        "quantization": quantization_of(model.config),
        "adapter": adapter.to_dict() if adapter else None,
        "adapter_name": model.active_adapter if adapter else None,
    }
    as_json = json.dumps(description, default=lambda value: sorted(value) if isinstance(value, set) else str(value))
    files = _tokenizer_files(tokenizer, processor)
    return json.loads(as_json) | {"tokenizer": files, "frozen": _frozen_fingerprints(model)}


def check_same_model(saved: dict[str, Any], model: Any, tokenizer: Any) -> None:
    """Refuses to resume on another model than `saved` describes. One from Python is not among the settings."""
    live = describe_model(model, tokenizer)
    for part, names in _DEFINING.items():
        before = saved[part] or {}  # None if there is no adapter
        now = live[part] or {}
        for name in names:
            if before.get(name) != now.get(name):
                raise UserError(
                    f"The {part} has {name} = {now.get(name)}, but the run being resumed had {before.get(name)}."
                )
    for name, fingerprint in saved["frozen"].items():
        if name in live["frozen"] and _differs(live["frozen"][name], fingerprint):
            raise UserError(f"The run being resumed was trained over other frozen weights: {name} differs.")


def idle_tower_weights(state: dict[str, Any], policy: Policy) -> set[str]:
    """In a learner's state, the weights of a vision tower that is now frozen, if they never had a gradient.

    Some checkpoints of runs on text hold those.
    """
    paths = {module: path for path, module in policy.named_modules()}
    tower = tuple(f"{paths[module]}." for module in tower_modules(policy.language_model).values())
    trained = {name for name, weight in policy.named_parameters() if weight.requires_grad}

    def is_idle(name: str) -> bool:
        moments = [value for key, value in state["optimizer"][name].items() if key != "step"]
        return not any(moment.any() for moment in moments)

    return {name for name in state["weights"] if name.startswith(tower) and name not in trained and is_idle(name)}


class StoredPolicy:
    """A policy on disk or on the Hub, inspected but not yet loaded.

    A run folder stands for its newest checkpoint, or for its best one if the run made that its `final/`.
    A checkpoint holds only the weights that were trained, and names the model that has the rest. Code that comes with
    any of it runs only under `trust_remote_code`, whatever the stored settings say. If it has a processor,
    `processor_kwargs` go over that one's settings.

    Attributes:
        source: The model to load, on which `new_adapter` is then put if it is not None.
        adapter: The PEFT config of the policy's adapter, new or saved; None for a whole model.
        settings: Those of the run that wrote the checkpoint; empty for anything else.
        precision: That of the run that trained it, or for a whole model that of its files.
    """

    def __init__(
        self,
        name: str,
        trust_remote_code: bool = False,
        processor_kwargs: Mapping[str, Any] | None = None,
        takes_classifier: bool = False,
    ) -> None:
        """A reward model is refused, unless `takes_classifier`."""
        path = Path(name).expanduser()
        if (path / "run.json").exists():
            path = _result_of_run(path, name)
            name = str(path)
        self.name = name
        self._trust = trust_remote_code
        self._takes_classifier = takes_classifier
        self.new_adapter: Any = None
        self.settings: dict[str, Any] = {}
        self._run_settings: dict[str, Any] = {}  # of the run that wrote the checkpoint, or that holds this final/
        self._trained: Mapping[str, torch.Tensor] = {}  # a checkpoint's master weights
        self._description: dict[str, Any] = {}  # a checkpoint's, from `describe_model`
        state = read_checkpoint(path) if (path / "state.json").exists() else None
        self.source = self._open_folder(path) if state is None else self._open_checkpoint(state)
        if self.source.processor and processor_kwargs:
            self.source = replace(self.source, processor=with_settings(self.source.processor, processor_kwargs))
        self.adapter = self.new_adapter or self.source.adapter
        self._is_whole_model = state is None and not self.adapter
        self.precision = self._own_precision(path, state or {})

    def load(self, precision: Precision) -> Policy:
        """The policy as it was trained, computing in `precision`."""
        model = load_model(self.source, self.new_adapter, self.precision_to_read(precision), needs_masters=False)
        cast_model(model, DTYPES[precision])
        return Policy(self.restore(model, self.precision), precision, self.source.open_vision(model))

    def precision_to_read(self, wanted: Precision) -> Precision:
        """The precision in which to read the weights, for a model that will compute in `wanted`.

        Transformers would round a whole model to nearest, and so lose what it has learned, so that is read as it is. A
        base is quantised from the precision that the run read it in, since another would give other values.
        """
        if self.source.quantization and not quantization_of(self.source.config):
            return self.precision
        return self.precision if self._is_whole_model and wanted != "fp32" else wanted

    @torch.no_grad()
    def restore(self, model: Any, precision: Precision) -> Any:
        """Gives a model made from `source` and `new_adapter` the checkpoint's masters, rounded as in `precision`."""
        language_model = model.get_base_model() if self.adapter else model
        if self._description:
            self._restore_trained(model, precision)
            self._check_frozen(model)
            if self._description["generation_config"]:
                language_model.generation_config = GenerationConfig.from_dict(self._description["generation_config"])
        if self.source.is_classifier:
            return model
        tokenizer = self.source.tokenizer
        language_model.generation_config = generation_config_as_trained(language_model, tokenizer, self._run_settings)
        return model

    def _restore_trained(self, model: Any, precision: Precision) -> None:
        weights = dict(model.named_parameters("model"))
        dtypes = policy_dtypes(model, DTYPES[precision])
        adapter_name = re.escape(self._description["adapter_name"] or "default")
        for saved, value in self._trained.items():
            name = re.sub(rf"\.{adapter_name}(?=(\.weight|\.bias)?$)", ".default", saved)
            if name not in weights or weights[name].shape != value.shape:
                raise UserError(
                    f"{self.name} holds {name}, which does not fit {self.source.base}. "
                    "If that run was given its model or `peft_config` from Python, use its final/ folder."
                )
            round_into(weights[name], rounded(value, dtypes[weights[name]], saved), saved)

    def _check_frozen(self, model: Any) -> None:
        weights = dict(model.named_parameters("model"))
        for name, fingerprint in self._description["frozen"].items():
            if name in weights and _differs(_fingerprint(weights[name]), fingerprint):
                raise UserError(
                    f"{self.name} was trained over other weights than {self.source.base} has: {name} differs. "
                    "If that run was given its model from Python, put its final/ folder on that model."
                )

    def _own_precision(self, path: Path, state: dict[str, Any]) -> Precision:
        """The precision that it was trained in, from the first place that records it.

        A checkpoint of the first release has only the setting, which may be `auto`, and its adapters have nothing. The
        run around them knows.
        """
        if self._is_whole_model:
            return precision_of(self.source.config.dtype)
        if self.source.base_record and not state:
            return self.source.base_record.precision
        for recorded in (state.get("precision"), self.settings.get("precision")):
            if recorded in DTYPES:
                return recorded
        path = path.absolute()
        run = path.parent.parent if state else path.parent
        is_in_run = (state or path.name == "final") and (run / "run.json").exists()
        recorded = RunFolder(run).facts().get("precision") if is_in_run else None
        return recorded if recorded in DTYPES else "fp32"

    def _open_folder(self, path: Path) -> ModelSource:
        """Inspects a model or an adapter.

        A `final/` of the first release records neither its stop tokens nor its base's quantisation, but its run does.
        """
        inspect = inspect_any_model if self._takes_classifier else inspect_model
        source = inspect(self.name, loading=LoadingConfig(trust_remote_code=self._trust))
        run = path.absolute().parent
        if path.name != "final" or not (run / "run.json").exists() or not (run / "config.yaml").exists():
            return source
        self._run_settings = read_yaml(run / "config.yaml")
        if not source.adapter or source.base_record:
            return source
        loading = LoadingConfig(**self._run_settings.get("loading", {}))
        trained_over = _newest_quantization(Checkpoints(run / "checkpoints"))
        quantization = choose_quantization(source.config, loading, is_loaded=False, trained_over=trained_over)
        return replace(source, quantization=quantization)

    def _open_checkpoint(self, state: dict[str, Any]) -> ModelSource:
        """Inspects the model that a checkpoint describes, and keeps its trained weights."""
        if "learner" not in state or "model" not in state:
            raise UserError(f"{self.name} is not the checkpoint of a language model that has a name or a folder.")
        description = state["model"]
        self._description = description
        self._trained = state["learner"]["weights"]
        self.settings = state.get("config", {})  # `Learner.save` writes none
        self._run_settings = self.settings
        model = self.settings.get("model") or self._from_config()
        revision = self.settings.get("loading", {}).get("revision")
        loading = LoadingConfig(revision=revision, trust_remote_code=self._trust)
        classes = description["config"].get("architectures") or []
        is_classifier = any(name.endswith(CLASSIFIER_SUFFIX) for name in classes)
        if is_classifier and not self._takes_classifier:
            raise not_a_language_model(self.name)
        inspect = inspect_as_classifier if is_classifier else inspect_model
        source = inspect(model, _read_tokenizer(description["tokenizer"], self._trust), loading)
        if description["config"]["model_type"] != source.config.model_type:
            source = source.text_model()
        if description["adapter"] and not source.adapter:
            self.new_adapter = stored_adapter(description["adapter"])
        if description["quantization"]:
            check_bitsandbytes(f"{self.name}, whose base was quantised,")
        return replace(source, rows=description["rows"], new_tokens=(), quantization=description["quantization"])

    def _from_config(self) -> Any:
        """Builds a model that was made in Python and so has no name. The checkpoint must hold all of its weights."""
        config = self._description["config"]
        if not self._description["adapter"] and config["model_type"] in CONFIG_MAPPING:
            architecture = CONFIG_MAPPING[config["model_type"]].from_dict(config)
            model = auto_class(architecture).from_config(
                architecture, dtype=torch.float32, trust_remote_code=self._trust
            )
            if all(name in self._trained for name, _ in model.named_parameters("model")):
                return model
        raise UserError(f"{self.name} holds part of a model that has no name or folder. Use that run's final/ folder.")


def _result_of_run(run: Path, name: str) -> Path:
    """A run's newest checkpoint, or the best one if that became `final/`. With no such checkpoint, `final/` itself.

    `name` is the run as the user gave it.
    """
    checkpoints = Checkpoints(run / "checkpoints")
    steps = checkpoints.steps()
    best = RunFolder(run).facts().get("best")
    if best:
        steps = [step for step in steps if step == best["step"]]
    if steps:
        return checkpoints.path(steps[-1])
    if not (run / "final").is_dir():
        raise UserError(f"The run {name} has no checkpoint yet.")
    return run / "final"


def _newest_quantization(checkpoints: Checkpoints) -> dict[str, Any]:
    """The quantisation that the newest checkpoint records. Nothing else does, for a model from Python."""
    steps = checkpoints.steps()
    if not steps:
        return {}
    return checkpoints.load(steps[-1], verify=False)["model"]["quantization"]


def _frozen_fingerprints(model: Any) -> dict[str, torch.Tensor]:
    """A fingerprint of each frozen weight, which is enough to notice another base.

    Packed bits are left out, and so is what an adapter stands in for or may rewrite. So is its own LoRA in a frozen
    vision tower, which is drawn afresh and does nothing.
    """
    adapter = getattr(model, "active_peft_config", None)
    if getattr(adapter, "init_lora_weights", True) not in (True, False, "gaussian"):  # PiSSA and others change the base
        return {}
    packed = {layer.weight for layer in quantized_layers(model)}
    return {
        name: _fingerprint(weight)
        for name, weight in model.named_parameters("model")
        if weight.numel()  # ZeRO-3 and FSDP2 leave it empty
        and not weight.requires_grad
        and weight not in packed
        and not re.search(r"\.(original_module|token_adapter|lora_\w+)\.", name)
    }


def _fingerprint(weight: torch.Tensor) -> torch.Tensor:
    return weight.detach().flatten()[-32:].to("cpu", torch.float32, copy=True)


def _differs(fingerprint: torch.Tensor, saved: torch.Tensor) -> bool:
    """Whether two fingerprints are further apart than rounding explains."""
    return bool((fingerprint - saved).norm() > _ROUNDING * saved.norm())


def _tokenizer_files(tokenizer: Any, processor: Processor | None) -> dict[str, np.ndarray]:
    """The tokenizer's and the processor's files by name, as byte arrays, which stay out of the checkpoint's JSON."""
    with TemporaryDirectory() as folder:
        if processor:
            processor.save(Path(folder))
        tokenizer.save_pretrained(folder)
        files = (path for path in Path(folder).rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): np.fromfile(path, np.uint8) for path in files}


def _read_tokenizer(files: dict[str, np.ndarray], trust_remote_code: bool) -> Any:
    """The tokenizer in a checkpoint's files, or the processor around it if they have one."""
    with TemporaryDirectory() as folder:
        for name, content in files.items():
            path = Path(folder, name).resolve()
            if not path.is_relative_to(Path(folder).resolve()):
                raise UserError(f"The checkpoint is damaged: {name!r} is not a tokenizer's file.")
            path.parent.mkdir(parents=True, exist_ok=True)
            content.tofile(path)
        tokenizer = load_tokenizer(folder, trust_remote_code)
        if has_processor(folder, revision=None):
            return read_processor(folder, revision=None, tokenizer=tokenizer, trust_remote_code=trust_remote_code)
        return tokenizer
