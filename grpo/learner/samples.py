"""Checks the samples that a learner is given, puts them in the one form that it computes with, and shares them out."""

import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import PIL.Image
import torch
import xxhash
from numpy.typing import NDArray

from grpo.learner.loss import FROM_A_CLASSIFIER, FROM_THE_MODEL
from grpo.models.packing import examples_of, input_keys, scored_tokens, split_evenly
from grpo.records import Ids, Image, Routing, Sample
from grpo.runtime.errors import UserError
from grpo.runtime.ranks import Ranks


@dataclass(frozen=True)
class SampleLimits:
    """What a model can read."""

    vocabulary: int
    max_length: int | None
    pad_id: int | None = None
    placeholder_id: int | None = None  # the token that stands for each of an image's embeddings
    why_blind: str | None = None  # if it takes no images
    is_classifier: bool = False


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
        digest.update(repr(sample.example).encode())
        for image in sample.images:
            digest.update(image.digest.encode())
    if len(set(ranks.all_gather(digest.intdigest()))) > 1:
        raise UserError("The ranks were given different samples. Give each all of them: the learner shares them out.")


def share_out(samples: Sequence[Sample], ranks: int) -> list[dict[int, Sample]]:
    """Each rank's samples, by index, with about as many tokens to compute. Those that score no token go to none."""
    scored = [index for index, sample in enumerate(samples) if scored_tokens(sample)]
    if ranks == 1:
        return [{index: samples[index] for index in scored}]
    kept = [samples[index] for index in scored]
    shares = split_evenly(list(map(input_keys, kept)), ranks, examples_of(kept))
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
    loss_mask = _checked_mask(sample.loss_mask, len(ids))
    if not limits.is_classifier and loss_mask[0]:
        raise UserError("loss_mask is on for the first id, which nothing predicts. Turn it off there.")
    if not limits.is_classifier and sample.token_types is not None:
        raise UserError("it has token_types, which only a sequence classifier reads.")
    checked = Sample(
        ids=ids,
        loss_mask=loss_mask,
        arrays=_checked_arrays(sample.arrays, len(ids), FROM_A_CLASSIFIER if limits.is_classifier else FROM_THE_MODEL),
        images=_checked_images(sample.images, ids, loss_mask, limits),
        routing=_checked_routing(sample.routing, len(ids)),
        example=_checked_example(sample.example),
        token_types=_checked_types(sample.token_types, len(ids)),
    )
    return _with_place_for_score(checked) if limits.is_classifier else checked


def _with_place_for_score(sample: Sample) -> Sample:
    """A classifier's sample in a language model's form: its score comes after all its ids, as a next token would."""
    if sample.loss_mask[:-1].any() or not sample.loss_mask[-1]:
        raise UserError("a sequence classifier has one score for it, so loss_mask must be on for the last id alone.")
    if sample.routing is not None:
        raise UserError("it has routing, which a sequence classifier does not replay.")
    return replace(
        sample,
        ids=np.append(sample.ids, np.int32(0)),
        loss_mask=np.append(False, sample.loss_mask),
        arrays={name: array[-1, ...] if array.ndim else array for name, array in sample.arrays.items()},
    )


def _checked_example(given: Any) -> int | None:
    if given is not None and not isinstance(given, Integral):
        raise UserError(f"example must be a whole number, and is {given!r:.60}.")
    return None if given is None else int(given)


def _checked_types(given: Any, length: int) -> Ids | None:
    if given is None:
        return None
    types = _as_array("token_types", given)
    _check_length("token_types", types, length)
    return types.astype(np.int32)


def _checked_mask(given: Any, length: int) -> NDArray[np.bool_]:
    mask = _as_array("loss_mask", given)
    _check_length("loss_mask", mask, length)
    if mask.dtype != np.bool_ and not np.isin(mask, (0, 1)).all():
        raise UserError("loss_mask must hold only 0 and 1. To weight tokens, give the loss an array.")
    return mask.astype(np.bool_, copy=False)


def _checked_arrays(given: Any, length: int, reserved: Sequence[str]) -> dict[str, NDArray[Any]]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise UserError(f"its arrays must be a dict from their names, not a {type(given).__name__}.")
    arrays = {}
    for name, values in given.items():
        if name in reserved:
            raise UserError(f"an array cannot be called {name!r}, which the learner itself gives a loss.")
        arrays[name] = _as_array(f"the array {name!r}", values)
        if arrays[name].ndim:
            _check_length(f"the array {name!r}", arrays[name], length)
    return arrays


def _checked_images(given: Any, ids: Ids, loss_mask: NDArray[np.bool_], limits: SampleLimits) -> tuple[Image, ...]:
    if not isinstance(given, list | tuple):
        raise UserError(f"its images must be a list, not a {type(given).__name__}.")
    if given and limits.why_blind:
        raise UserError(f"it has images, and this learner's model cannot see: {limits.why_blind}.")
    images = []
    first_free = 0  # the first place after the images so far
    for index, image in enumerate(given):
        try:
            checked = _checked_image(image, len(ids), first_free)
            _check_placeholders(ids[checked.places], loss_mask[checked.places], limits.placeholder_id)
        except UserError as error:
            raise UserError(f"image {index}: {error}") from None
        images.append(checked)
        first_free = int(checked.places[-1]) + 1
    return tuple(images)


def _checked_image(image: Any, length: int, first_free: int) -> Image:
    if not isinstance(image, Image):
        raise UserError(
            f"it is a {type(image).__module__}.{type(image).__name__}, not a grpo.records.Image. "
            "The sequences that Learner.sample gives have theirs."
        )
    try:
        PIL.Image.open(io.BytesIO(image.data), formats=("PNG", "JPEG"))  # which reads only the header
    except (OSError, TypeError, PIL.Image.DecompressionBombError):
        raise UserError("its data must be the bytes of a PNG or JPEG file.") from None
    places = _as_array("places", image.places)
    if places.ndim != 1 or not len(places) or places.dtype.kind not in "iu":
        raise UserError(f"places must list the indices of its placeholders among the ids, and is {image.places!r:.60}.")
    places = places.astype(np.int64, copy=False)
    if places.min() < 0 or places.max() >= length:
        raise UserError(f"places runs from {places.min()} to {places.max()}, and there are {length} ids.")
    if places.max() == length - 1:
        raise UserError("it has a placeholder at the last id, which the model never reads.")
    if places[0] < first_free or (np.diff(places) <= 0).any():
        raise UserError("places must rise, and come after those of the image before.")
    return image if places is image.places else Image(image.data, places)


def _check_placeholders(ids: Ids, loss_mask: NDArray[np.bool_], placeholder_id: int | None) -> None:
    """`ids` and `loss_mask` are those at an image's places."""
    if placeholder_id is not None and (ids != placeholder_id).any():
        other = ids[ids != placeholder_id][0]
        raise UserError(f"one of its places has the id {other}, and the model's placeholder is {placeholder_id}.")
    if loss_mask.any():
        raise UserError("loss_mask is on for its placeholders, which the model does not write. Turn it off there.")


def _checked_routing(given: Any, length: int) -> Routing | None:
    if given is None:
        return None
    routing = _as_array("routing", given)
    if routing.ndim != 3 or len(routing) != length - 1 or routing.dtype.kind not in "iu":
        raise UserError(
            f"routing must be integers of shape [{length - 1}, expert layers, experts for each token], with a row "
            f"for each id but the last. It has {routing.dtype} and shape {list(routing.shape)}."
        )
    return routing.astype(np.int16, copy=False)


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
