"""`grpo export`: a checkpoint as a model that needs nothing of ours."""

import os
import re
import warnings
from pathlib import Path
from typing import Any

import torch

from grpo.models.card import write_model_card
from grpo.models.checkpoints import StoredPolicy
from grpo.models.config import ExportConfig
from grpo.models.embeddings import untie
from grpo.models.hardware import DTYPES
from grpo.models.loading import load_base, with_adapter
from grpo.models.precision import cast_model
from grpo.models.quantization import dequantize, is_bitsandbytes
from grpo.models.saving import save_pretrained
from grpo.runtime.config import read_yaml
from grpo.runtime.console import say
from grpo.runtime.errors import UserError, brief
from grpo.runtime.files import written_aside
from grpo.runtime.run_folder import RunFolder


def export_checkpoint(config: ExportConfig) -> None:
    """Writes a stored policy to `config.output_dir`, whole or not at all."""
    target = Path(config.output_dir).expanduser().resolve()
    _check_free(target)
    stored = StoredPolicy(config.model, config.trust_remote_code, takes_classifier=True)
    if not config.merge and not stored.adapter:
        raise UserError(f"merge = false writes an adapter, and {stored.name} is a whole model.")
    settings, metrics = _history(stored)
    model = _load(stored, config)
    with written_aside(target) as unfinished:
        save_pretrained(model, stored.source.tokenizer, unfinished, settings, stored.source.processor)
        write_model_card(unfinished, settings, metrics, model_name=target.name)
        _check_free(target)  # minutes may have passed
    say(f"Exported {stored.name} to {config.output_dir}.")


def _check_free(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"output_dir: {target} is not an empty folder. Choose another.")
    existing = next(path for path in target.parents if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UserError(f"output_dir: {existing} is not a folder that can be written to.")


def _load(stored: StoredPolicy, config: ExportConfig) -> Any:
    """The policy on the CPU as it is to be saved: in the precision asked for, and with its adapter merged if asked."""
    precision = stored.precision if config.precision == "auto" else config.precision
    trained_in = "fp32" if precision == "fp32" else stored.precision  # in fp32, the masters are what is asked for
    merges = config.merge and bool(stored.adapter)
    dtype = DTYPES[trained_in if merges else stored.precision_to_read(precision)]
    is_quantized = is_bitsandbytes(stored.source.quantization)
    base_dtype = DTYPES[stored.precision] if is_quantized else dtype
    base = load_base(stored.source, base_dtype, on_cpu=True)
    # The adapter learned on the quantised values, and quantising their sum would round most of it away.
    if config.merge and is_quantized:
        dequantize(base, base_dtype)
    model = with_adapter(base, stored.source, stored.new_adapter)
    cast_model(model, dtype)
    stored.restore(model, trained_in)
    if merges:  # the sum is exact, and all of it is rounded as trained weights are
        cast_model(model, torch.float32)
        model = _merged(model).requires_grad_()
    cast_model(model, DTYPES[precision])
    if is_quantized and not merges:  # saved beside the adapter, as the precision to read its base in
        model.config.dtype = base_dtype
    return model


def _merged(model: Any) -> Any:
    """The base with its adapter merged in. Tied embeddings stay tied only if the adapter changed both alike."""
    base = model.get_base_model()
    was_tied = getattr(base.config, "tie_word_embeddings", False)
    untie(base)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*tie_word_embeddings")
            merged = model.merge_and_unload(safe_merge=True)
    except (AttributeError, NotImplementedError, ValueError) as error:
        raise UserError(f"This adapter cannot be merged; use --merge false. {brief(error)}") from None
    embeddings = merged.get_input_embeddings()
    head = merged.get_output_embeddings()
    is_tied = was_tied and head is not None and head.weight.equal(embeddings.weight)
    if is_tied:
        head.weight = embeddings.weight
    merged.config.tie_word_embeddings = is_tied
    merged.config.get_text_config().tie_word_embeddings = is_tied
    return merged


def _history(stored: StoredPolicy) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The run's settings, and its metrics up to this checkpoint, if it is still in its run folder."""
    path = Path(stored.name).expanduser().absolute()
    step = re.fullmatch(r"step-(\d+)", path.name)
    run = path.parent.parent if step else path.parent
    if not (step or path.name == "final") or not (run / "run.json").exists():
        return stored.settings or {"model": stored.source.base}, []
    metrics = [row for row in RunFolder(run).read_metrics() if not step or row["step"] <= int(step[1])]
    return stored.settings or read_yaml(run / "config.yaml"), metrics
