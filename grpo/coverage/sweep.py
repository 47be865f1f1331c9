"""Tries each model type as a run would use it, and prints a verdict on each."""

import tempfile
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from grpo.coverage.checkpoints import load_reference, save_tiny_model, tiny_tokenizer
from grpo.coverage.comparison import LONGEST_SEQUENCE, compare, lookahead, rounding_ratio
from grpo.coverage.results import Result, summary
from grpo.coverage.shrinking import tiny_config
from grpo.data.config import DataConfig
from grpo.learner.config import OptimConfig
from grpo.learner.learner import Learner
from grpo.models.config import LoadingConfig, LoraConfig
from grpo.models.hardware import Precision
from grpo.models.parity import choose_path
from grpo.rollout.config import RolloutConfig
from grpo.runtime.config import Section
from grpo.runtime.console import console, say
from grpo.runtime.errors import UserError, brief

TOLERANCE = 2e-4  # for each of a result's errors
MOST_ROUNDING = 5  # for its rounding ratio


class _Settings(Section):
    """The `LearnerSettings` of a run that changes no default but its precision and its engine."""

    precision: Literal["auto", "fp32", "bf16", "fp16"]
    seed: int = 0
    max_steps: int = 1
    cpu_threads: int | None = 1
    ddp_timeout: float = 1800
    optim: OptimConfig = OptimConfig()
    loading: LoadingConfig = LoadingConfig()
    lora: LoraConfig = LoraConfig()
    rollout: RolloutConfig = RolloutConfig(engine="local")
    data: DataConfig = DataConfig()


def sweep(model_types: Sequence[str] = ()) -> list[Result]:
    """Checks these types, or else every causal-LM type, and prints a line for each."""
    for model_type in model_types:
        _check_known(model_type)
    results = []
    for model_type in model_types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with _quiet():
            result = check_type(model_type)
        say(_line(result), "red" if result.is_fault else None)
        results.append(result)
    say(summary(results))
    return results


def check_type(model_type: str) -> Result:
    """Any exception becomes a verdict: the type's own before our code has run, and ours from then on."""
    with tempfile.TemporaryDirectory(prefix="grpo-coverage-") as folder:
        try:
            save_tiny_model(tiny_config(model_type), folder)
            reference = load_reference(folder, torch.float32)
            is_causal = lookahead(reference) <= TOLERANCE
        except Exception as error:
            return Result(model_type, "not buildable", brief(error))
        when = ""
        try:
            result = _check_in_fp32(model_type, folder, reference, is_causal)
            when = "in bf16: "
            return result if result.is_fault else _check_in_bf16(result, folder, reference)
        except UserError as error:
            return Result(model_type, "refused", when + str(error).replace(folder, "the model"))
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            return Result(model_type, "failed", f"{when}{brief(error)} ({Path(frame.filename).name}:{frame.lineno})")


def _check_in_fp32(model_type: str, folder: str, reference: Any, is_causal: bool) -> Result:
    with _open_learner(folder, "fp32") as learner:
        if not is_causal:
            return Result(model_type, "wrong", "its own forward pass reads later tokens, and it is not refused")
        errors = compare(learner, reference)
        result = _path_taken(model_type, learner)
    if max(errors) > TOLERANCE:
        return Result(model_type, "wrong", f"the {result.verdict} path differs from its own forward pass", errors)
    return replace(result, errors=errors)


def _check_in_bf16(in_fp32: Result, folder: str, reference: Any) -> Result:
    """The verdict of both precisions together, which is the worse."""
    with _open_learner(folder, "bf16") as learner:
        ratio = rounding_ratio(learner, reference, rounded=load_reference(folder, torch.bfloat16))
        in_bf16 = _path_taken(in_fp32.model_type, learner)
    result = replace(in_fp32, rounding_ratio=ratio)
    if not ratio <= MOST_ROUNDING:
        return replace(result, verdict="wrong", cause="in bf16: it is further from fp32 than its own forward pass is")
    if in_fp32.verdict == "fast" and in_bf16.verdict == "plain":
        return replace(result, verdict="plain", cause=f"in bf16: {in_bf16.cause}")
    return result


def _open_learner(folder: str, precision: Precision) -> Learner:
    return Learner(folder, _Settings(precision=precision), tokenizer=tiny_tokenizer(), max_length=LONGEST_SEQUENCE)


def _path_taken(model_type: str, learner: Learner) -> Result:
    policy = learner.sharding.policy
    if policy.fast:
        return Result(model_type, "fast")
    return Result(model_type, "plain", choose_path(policy, LONGEST_SEQUENCE) or "")  # the learner only prints the cause


def _check_known(model_type: str) -> None:
    if model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return
    similar = get_close_matches(model_type, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, n=1)
    hint = f"Did you mean {similar[0]}?" if similar else "Give the model_type in a model's config.json."
    raise UserError(f"{model_type!r} is not a causal-LM type in transformers {transformers.__version__}. {hint}")


def _line(result: Result) -> str:
    parts = [f"{result.model_type:<24}", f"{result.verdict:<7}"]
    if result.errors:
        parts.append("log-probs {:.0e}, gradient {:.0e}, sampled {:.0e}".format(*result.errors))
    if result.rounding_ratio is not None:
        parts.append(f"bf16 {result.rounding_ratio:.1f}x")
    return "  ".join([*parts, result.cause]).rstrip()


@contextmanager
def _quiet() -> Iterator[None]:
    """Hides what a run says at its start, and the libraries' remarks on tiny configs and on missing kernels."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with console.capture(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
