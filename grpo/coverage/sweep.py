"""Tries each model type as a run would use it, and prints a verdict on each."""

import tempfile
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from grpo.coverage.checkpoints import save_tiny_model, tiny_tokenizer
from grpo.coverage.comparison import LONGEST_SEQUENCE, compare, lookahead
from grpo.coverage.results import Result, summary
from grpo.coverage.shrinking import tiny_config
from grpo.models.loading import inspect_model, load_model
from grpo.models.parity import choose_path
from grpo.models.policy import Policy
from grpo.runtime.console import say
from grpo.runtime.errors import UserError, brief

TOLERANCE = 2e-4  # for each of a result's errors


def sweep(model_types: Sequence[str] = ()) -> list[Result]:
    """Checks these types, or else every causal-LM type, and prints a line for each."""
    for model_type in model_types:
        _check_known(model_type)
    results = []
    for model_type in model_types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with _quiet_libraries():
            result = check_type(model_type)
        say(_line(result), "red" if result.is_fault else None)
        results.append(result)
    say(summary(results))
    return results


def check_type(model_type: str) -> Result:
    """Any exception becomes a verdict: the type's own before our code has run, and ours from then on."""
    with tempfile.TemporaryDirectory(prefix="grpo-coverage-") as folder:
        try:
            reference = save_tiny_model(tiny_config(model_type), Path(folder))
            is_causal = lookahead(reference) <= TOLERANCE
        except Exception as error:
            return Result(model_type, "not buildable", brief(error))
        try:
            return _check_checkpoint(model_type, folder, reference, is_causal)
        except UserError as error:
            return Result(model_type, "refused", str(error).replace(folder, "It"))
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            return Result(model_type, "failed", f"{brief(error)} ({Path(frame.filename).name}:{frame.lineno})")


def _check_checkpoint(model_type: str, folder: str, reference: Any, is_causal: bool) -> Result:
    source = inspect_model(folder, tiny_tokenizer())
    policy = Policy(load_model(source, adapter=None, precision="fp32"))
    why_plain = choose_path(policy, LONGEST_SEQUENCE)
    if not is_causal:
        return Result(model_type, "wrong", "its own forward pass reads later tokens, and it is not refused")
    errors = compare(policy, source.tokenizer, reference)
    if max(errors) > TOLERANCE:
        path = "fast" if policy.fast else "plain"
        return Result(model_type, "wrong", f"the {path} path differs from its own forward pass", errors)
    if why_plain:
        return Result(model_type, "plain", why_plain, errors)
    return Result(model_type, "fast", errors=errors)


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
    return "  ".join([*parts, result.cause]).rstrip()


@contextmanager
def _quiet_libraries() -> Iterator[None]:
    """Hides their remarks on tiny configs and on missing kernels."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
