"""Checks the samples that a learner is given, puts them in the one form that it computes with, and shares them out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from grpo.learner.loss import FROM_THE_MODEL
from grpo.models.packing import model_inputs, scored_tokens, split_evenly
from grpo.records import Ids, Sample
from grpo.runtime.errors import UserError
from grpo.runtime.ranks import Ranks


@dataclass(frozen=True)
class SampleLimits:
    """What a model can read."""

    vocabulary: int
    max_length: int | None
    pad_id: int | None = None


def checked_samples(samples: Iterable[Sample], limits: SampleLimits) -> list[Sample]:
    """The same samples, made of NumPy arrays. The first that is wrong gets an error with its index."""
    if not isinstance(samples, Iterable):
        raise UserError(f"Give a list of samples, not one {type(samples).__name__}.")
    checked = []
    for index, sample in enumerate(samples):
        try:
            checked.append(_checked(sample, limits))
        except UserError as error:
            raise UserError(f"Sample {index}: {error}") from None
    return checked


def check_same_on_every_rank(samples: Sequence[Sample], ranks: Ranks) -> None:
    """Only rank 0's samples are used, so others that differ would be lost without a word."""
    if ranks.count == 1:
        return
    digest = xxhash.xxh3_64()
    for sample in samples:
        digest.update(sample.ids.tobytes())
        digest.update(sample.loss_mask.tobytes())
    if len(set(ranks.all_gather(digest.intdigest()))) > 1:
        raise UserError("The ranks were given different samples. Give each all of them: the learner shares them out.")


def share_out(samples: Sequence[Sample], ranks: int) -> list[dict[int, Sample]]:
    """Each rank's samples, by index, with about as many tokens to compute. Those that score no token go to none."""
    scored = [index for index, sample in enumerate(samples) if scored_tokens(sample)]
    if ranks == 1:
        return [{index: samples[index] for index in scored}]
    shares = split_evenly([model_inputs(samples[index]) for index in scored], ranks)
    return [{scored[place]: samples[scored[place]] for place in share} for share in shares]


def checked_ids(given: Any, limits: SampleLimits) -> Ids:
    ids = _as_array("ids", given)
    if ids.ndim != 1 or not len(ids):
        raise UserError(f"ids must be one sequence of tokens, and has shape {list(ids.shape)}.")
    if ids.dtype.kind not in "iu":
        raise UserError(f"ids must be integers, and has {ids.dtype}.")
    is_unknown = (ids < 0) | (ids >= limits.vocabulary)
    if np.count_nonzero(is_unknown):
        raise UserError(
            f"ids has {ids[is_unknown][0]}, and the model's vocabulary runs from 0 to {limits.vocabulary - 1}."
        )
    if limits.max_length and len(ids) > limits.max_length:
        raise UserError(f"it has {len(ids)} ids, and this learner's model can read {limits.max_length}.")
    if ids[:2].tolist() == [limits.pad_id] * 2:
        raise UserError("ids starts with padding, which the model would attend to. Give each sequence unpadded.")
    return ids.astype(np.int32, copy=False)


def _checked(sample: Sample, limits: SampleLimits) -> Sample:
    if not isinstance(sample, Sample):
        raise UserError(f"it is a {type(sample).__name__}, not a grpo.Sample.")
    ids = checked_ids(sample.ids, limits)
    return Sample(ids, _checked_mask(sample.loss_mask, len(ids)), _checked_arrays(sample.arrays, len(ids)))


def _checked_mask(given: Any, length: int) -> NDArray[np.bool_]:
    mask = _as_array("loss_mask", given)
    _check_length("loss_mask", mask, length)
    if mask.dtype != np.bool_ and not np.isin(mask, (0, 1)).all():
        raise UserError("loss_mask must hold only 0 and 1. To weight tokens, give the loss an array.")
    if mask[0]:
        raise UserError("loss_mask is on for the first id, which nothing predicts. Turn it off there.")
    return mask.astype(np.bool_, copy=False)


def _checked_arrays(given: Any, length: int) -> dict[str, NDArray[Any]]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise UserError(f"its arrays must be a dict from their names, not a {type(given).__name__}.")
    arrays = {}
    for name, values in given.items():
        if name in FROM_THE_MODEL:
            raise UserError(f"an array cannot be called {name!r}, which the learner itself gives a loss.")
        arrays[name] = _as_array(f"the array {name!r}", values)
        if arrays[name].ndim:
            _check_length(f"the array {name!r}", arrays[name], length)
    return arrays


def _as_array(label: str, values: Any) -> NDArray[Any]:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        if values.is_floating_point():
            values = values.float()  # NumPy has no bf16
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError):  # ragged, or a list of tensors that NumPy cannot read
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise UserError(f"{label} must be a list, array or tensor of numbers, and is {values!r:.60}.")
    return array


def _check_length(label: str, array: NDArray[Any], length: int) -> None:
    if array.shape != (length,):
        raise UserError(f"{label} needs an entry for each of the {length} ids, and has shape {list(array.shape)}.")
