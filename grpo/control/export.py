"""A policy as one ONNX file, with its normaliser and its action bounds."""

import logging
import warnings
from pathlib import Path

import torch

from grpo.control.policy import SACPolicy
from grpo.runtime.extras import require
from grpo.runtime.files import written_aside

MODULES = ("onnx", "onnxscript")


def export_onnx(policy: SACPolicy, path: Path) -> None:
    """Writes a graph from `obs` [batch, features] to `actions` [batch, joints], in float32."""
    require("control", *MODULES)
    example = torch.zeros(2, len(policy.normalizer.mean))  # a batch of 1 would be taken for fixed
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it reports each torchvision operator that it lacks
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            policy,
            (example,),
            input_names=["obs"],
            output_names=["actions"],
            dynamic_shapes=[{0: "batch"}],
            opset_version=18,
            verbose=False,
        )
    assert program
    with written_aside(path) as draft:
        draft.write_bytes(program.model_proto.SerializeToString())
