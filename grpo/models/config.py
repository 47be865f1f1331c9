"""The settings for loading a model, for its adapter, and for `grpo export`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from grpo.runtime.config import Section


class LoadingConfig(Section):
    revision: str | None = None
    """The branch, tag or commit of a model on the Hub."""
    quantization: Literal["none", "nf4", "fp4", "int8"] = "none"
    """Holds the frozen base in 4 or 8 bits, through bitsandbytes, under an adapter. QLoRA is `nf4`."""
    double_quantization: bool = True
    """In 4 bits, quantises the scales too, which saves 0.37 bits per weight."""
    added_tokens: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """Tokens to add to the tokenizer. Their embeddings are trained, under an adapter too."""
    train_vision: bool = False
    """Also trains a vision-language model's tower and projector: all their weights, or LoRA on their linear layers."""
    processor_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Settings for the model's processor, such as `do_image_splitting` or `max_pixels`. `final/` keeps them."""
    trust_remote_code: bool = False
    """Runs the Python code that a model or its tokenizer comes with. Read that code first."""


class LoraConfig(Section):
    rank: int = Field(default=0, ge=0, le=2**16)
    """The rank of a new adapter; 0 trains all weights. A `model` that is an adapter goes on training as it is."""
    alpha: PositiveInt | None = None
    """The adapter's output is scaled by alpha / rank. Default: twice the rank."""
    target_modules: list[str] = Field(default_factory=list)
    """The modules to adapt. Default: the text model's linear layers and experts, but not its head or routers."""
    modules_to_save: list[str] = Field(default_factory=list)
    """Modules to train whole, and save with the adapter."""
    use_rslora: bool = False
    """Scales by alpha / sqrt(rank) instead."""
    use_dora: bool = False
    """Also trains the length of each adapted row (DoRA)."""

    @model_validator(mode="after")
    def _check_rank(self) -> Self:
        for name in ("modules_to_save", "use_rslora", "use_dora"):
            if getattr(self, name) and not self.rank:
                raise ValueError(f"{name} describes a new adapter, so set lora.rank")
        return self


class ExportConfig(Section):
    """Turns a checkpoint into a Hugging Face model, with its tokenizer and a model card."""

    model: str = Field(min_length=1)
    """A checkpoint, a run folder (its newest checkpoint, or the best if that became `final/`), or an adapter."""
    output_dir: str = Field(min_length=1)
    """A folder that is new or empty."""
    merge: bool = True
    """Merges an adapter into its base; false writes the adapter alone."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is the run's own. `fp32` gives a checkpoint's master weights; the others round without bias."""
    trust_remote_code: bool = False
    """Runs the Python code that the model or its tokenizer comes with, whatever the run's own settings say."""
