"""Loads a model's processor, with or without torchvision, and gives it the user's settings."""

import copy
import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import PIL.Image
from huggingface_hub.dataclasses import validate_typed_dict
from transformers import AutoProcessor, ProcessorMixin
from transformers.utils import PushToHubMixin, is_torchvision_available

from grpo.models.base_record import find_file
from grpo.models.config import LoadingConfig
from grpo.models.vision.processor import Processor
from grpo.runtime.errors import UserError, brief

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


class VideoSettings(PushToHubMixin):
    """Stands in for a video processor, which needs torchvision, and keeps its settings so that they are saved."""

    _auto_class = None

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = dict(settings)

    def to_dict(self) -> dict[str, Any]:
        return dict(self._settings)


@contextmanager
def accepting_video_settings() -> Iterator[None]:
    """While this lasts, a processor takes `VideoSettings` in the place of its video processor."""
    check = ProcessorMixin.check_argument_for_proper_class

    def check_others(processor: Any, name: str, part: Any) -> Any:
        return VideoSettings if isinstance(part, VideoSettings) else check(processor, name, part)

    with patch.object(ProcessorMixin, "check_argument_for_proper_class", check_others):
        yield


class Origin(NamedTuple):
    """A folder or a Hub id that may hold a processor."""

    name: str
    revision: str | None


def load_processor(
    given: Any, own: Origin, base: Origin, config: Any, tokenizer: Any, loading: LoadingConfig
) -> Processor:
    """The processor that the user gave, or else the model's own, or else that of an adapter's base."""
    trust = loading.trust_remote_code
    original = None
    if base.name and has_processor(*base):
        original = read_processor(*base, tokenizer, trust)
    if given is not None:
        found = given
    elif own != base and has_processor(*own):
        found = read_processor(*own, tokenizer, trust)
    else:
        found = original
    if found is None:
        raise ValueError("the model has no processor_config.json or preprocessor_config.json")
    if not _reads_images(found) or getattr(config, "image_token_id", None) is None:
        raise ValueError(f"{type(found).__name__} does not put placeholders for images among the text's tokens")
    wrapped = copy.copy(found)
    wrapped.tokenizer = tokenizer
    processor = Processor(wrapped, config.image_token_id, _changed_settings(wrapped, original or wrapped))
    return with_settings(processor, loading.processor_kwargs)


def with_settings(processor: Processor, settings: Mapping[str, Any]) -> Processor:
    """The processor with these settings, its own or its image processor's, which it then saves with itself."""
    if not settings:
        return processor
    old = processor.wrapped
    known = _settings_of(old)
    for name in settings:
        if name not in known:
            raise UserError(
                f"processor_kwargs: {type(old).__name__} saves no setting {name!r}. It has {', '.join(sorted(known))}."
            )
    try:
        new = _rebuilt(old, settings)
    except Exception as error:  # the checks have error classes of their own
        raise UserError(f"processor_kwargs: the processor does not take {dict(settings)}. {brief(error)}") from None
    return Processor(new, processor.placeholder_id, processor.arguments | _changed_settings(new, old))


def _rebuilt(processor: Any, settings: Mapping[str, Any]) -> Any:
    """A new processor with these settings, which has been tried on a picture."""
    old = processor.image_processor
    for_images = {name: value for name, value in settings.items() if name in old.valid_kwargs.__annotations__}
    validate_typed_dict(old.valid_kwargs, for_images)
    arguments = _constructor_arguments(processor)
    arguments |= {name: value for name, value in settings.items() if name in arguments}
    arguments["image_processor"] = type(old).from_dict(copy.deepcopy(old.to_dict() | for_images))
    with accepting_video_settings():
        new = type(processor)(**arguments)
    new(images=[[PIL.Image.new("RGB", (64, 64))]], text=[str(new.image_token)])
    return new


def has_processor(name: str, revision: str | None) -> bool:
    return any(find_file(name, file, revision) for file in _PROCESSOR_FILES)


def read_processor(name: str, revision: str | None, tokenizer: Any, trust_remote_code: bool) -> Any:
    """The transformers processor in a folder or on the Hub, around `tokenizer`."""
    parts = {"tokenizer": tokenizer}
    if not is_torchvision_available():
        parts["video_processor"] = VideoSettings(_video_settings(name, revision))
    with accepting_video_settings():
        return AutoProcessor.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code, **parts)


def _reads_images(processor: Any) -> bool:
    """Whether this is a transformers processor that puts placeholders for images among the text's tokens."""
    has_parts = all(getattr(processor, part, None) for part in ("image_processor", "image_token"))
    return isinstance(processor, ProcessorMixin) and has_parts


def _constructor_arguments(processor: Any) -> dict[str, Any]:
    names = inspect.signature(type(processor).__init__).parameters
    return {name: getattr(processor, name) for name in names if hasattr(processor, name)}


def _settings_of(processor: Any) -> dict[str, Any]:
    """All that can be set and saved in the processor and its image processor, as JSON values."""
    images = processor.image_processor
    saved = json.loads(images.to_json_string())
    fixed = getattr(processor, "images_kwargs", {})  # the processor passes these at each call, whatever is saved
    settings = {name: saved.get(name) for name in images.valid_kwargs.__annotations__ if name not in fixed}
    numbers = {name: value for name, value in _constructor_arguments(processor).items() if isinstance(value, int)}
    return settings | numbers


def _changed_settings(processor: Any, original: Any) -> dict[str, Any]:
    before = _settings_of(original)
    return {name: value for name, value in _settings_of(processor).items() if value != before.get(name)}


def _video_settings(name: str, revision: str | None) -> dict[str, Any]:
    """Those of the model's video processor, from the first of the places where transformers looks for them."""
    nested = _read_json(name, "processor_config.json", revision).get("video_processor")
    settings = nested or _read_json(name, "video_preprocessor_config.json", revision)
    return settings or _read_json(name, "preprocessor_config.json", revision)


def _read_json(name: str, file: str, revision: str | None) -> dict[str, Any]:
    path = find_file(name, file, revision)
    return json.loads(Path(path).read_text(encoding="utf-8")) if path else {}
