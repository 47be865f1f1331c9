"""`ModelSource`: all that is known of a model before its weights are read."""

from dataclasses import dataclass, field, replace
from typing import Any

from grpo.models.architectures import empty_model, text_part
from grpo.models.base_record import BaseRecord
from grpo.models.load_errors import explained
from grpo.models.vision import open_vision
from grpo.models.vision.interface import Vision
from grpo.models.vision.processor import Processor
from grpo.runtime.errors import UserError

_TEXT_MODEL_ALONE = (
    "only its text model is loaded, as it is for an adapter or a checkpoint of a run on text, and for a Learner "
    "whose `tokenizer` is not the processor"
)


@dataclass(frozen=True)
class ModelSource:
    """All that is known of a model before its weights are read."""

    model: Any  # a Hub id, a folder or a loaded model
    base: str  # where the base weights are, which for an adapter is elsewhere
    config: Any
    tokenizer: Any
    adapter: Any  # the PEFT config, if `model` is an adapter
    rows: int  # the embeddings that the tokenizer needs
    new_tokens: tuple[int, ...] = ()  # whose embeddings a new adapter must train
    quantization: dict[str, Any] = field(default_factory=dict)  # the model's own settings, or those to load it with
    revision: str | None = None  # of `model`
    base_record: BaseRecord | None = None  # if `model` is an adapter that we saved
    processor: Processor | None = None  # None if the model cannot see
    why_blind: str = "it is a text model"  # if there is no processor
    reads_images: bool = False  # whether the policy is to be shown any
    whole_config: Any = None  # the checkpoint's, if only its text model is loaded
    train_vision: bool = False
    trust_remote_code: bool = False
    is_classifier: bool = False  # whether it is loaded as a sequence classifier
    has_new_head: bool = False  # whether neither the classifier's base nor its adapter holds a head

    @property
    def base_revision(self) -> str | None:
        return self.adapter.revision if self.adapter else self.revision

    @property
    def is_resized(self) -> bool:
        return self.rows != self.config.get_text_config().vocab_size

    @property
    def context_length(self) -> int | None:
        return context_length(self.config)

    @property
    def is_part_of_checkpoint(self) -> bool:
        """Whether only the text model of a multimodal checkpoint is loaded."""
        return self.whole_config is not None

    def outline(self) -> Any:
        """The model's modules: a loaded model itself, and otherwise one without weights."""
        if not isinstance(self.model, str):
            return self.model
        with explained(self.base):
            if self.is_part_of_checkpoint:  # the text config alone may have no auto class
                return empty_model(self.whole_config, trust_remote_code=self.trust_remote_code, text_alone=True)
            return empty_model(self.config, trust_remote_code=self.trust_remote_code)

    def open_vision(self, model: Any) -> Vision | None:
        """The image side of the model that was loaded from this source, if it is to be shown images."""
        return open_vision(model, self.processor) if self.processor and self.reads_images else None

    def for_text(self) -> "ModelSource":
        """The source for a run without images. Where transformers can load the text model alone, only that is loaded.

        What is saved then loads with `AutoModelForCausalLM`. An adapter that was saved on the whole model stays on it.
        """
        if self.train_vision:
            raise UserError("loading.train_vision is on, and there are no images to train the vision tower on.")
        source = replace(self, reads_images=False)
        if self.adapter or not isinstance(self.model, str):
            return source
        return source.text_model()

    def text_model(self) -> "ModelSource":
        """The source that loads what `AutoModelForCausalLM` does, which for Qwen3.5 leaves out the vision tower."""
        config = text_part(self.config)
        if config is None:
            return self
        return replace(
            self,
            config=config,
            processor=None,
            why_blind=_TEXT_MODEL_ALONE,
            reads_images=False,
            whole_config=self.config,
        )


def context_length(config: Any) -> int | None:
    """The most tokens that a model's config says it takes, if it says."""
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if length and length > 0 else None
