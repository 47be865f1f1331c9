"""A sequence classifier's logits for many texts, each as the model gives them for that text alone."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils import find_adapter_config_file

from grpo.models.architectures import names_classifier
from grpo.models.classifier_policy import in_fp32
from grpo.models.classifier_source import inspect_as_classifier
from grpo.models.forwards import replaced
from grpo.models.hardware import DTYPES, Precision, cpu_lanes
from grpo.models.load_errors import check_not_run_or_checkpoint
from grpo.models.loading import load_base, with_adapter
from grpo.models.source import ModelSource, context_length
from grpo.runtime.errors import UserError, brief

_TOKENS_ON_A_CPU = 512
_TOKENS_ON_A_GPU = 16384
_WIDTHS_IN_A_PASS = 16  # hidden states' worth of activations that a token has at once
_MOST_LANES = 8
_MOST_PADDING = 0.1
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.05, torch.float16: 0.01}
_LAST_LINEARS = 10  # those of the last layer and the head
_NO_LIMIT = 10**9  # a tokenizer that states none gives 1e30


class Encoding(NamedTuple):
    """One tokenized text, or pair of texts."""

    ids: tuple[int, ...]
    types: tuple[int, ...] = ()  # which text of a pair each token is from, where the model asks


@dataclass(frozen=True)
class ClassifierSource:
    """All that is known of a classifier before its weights are read."""

    name: str
    config: Any
    tokenizer: Any
    adapted: ModelSource | None = None  # if `name` is a PEFT adapter

    def gpu_bytes(self, precision: Precision, tokens: int | None) -> int:
        """An estimate of its weights, and of the activations of a batch of `tokens`."""
        with torch.device("meta"):
            model = AutoModelForSequenceClassification.from_config(copy.deepcopy(self.config), trust_remote_code=False)
        width = model.get_input_embeddings().weight.shape[1]
        numbers = model.num_parameters() + (tokens or _TOKENS_ON_A_GPU) * _WIDTHS_IN_A_PASS * width
        return numbers * DTYPES[precision].itemsize


def inspect_classifier(model: str) -> ClassifierSource:
    """Reads a classifier's config and tokenizer, and refuses a model of another kind."""
    name = str(Path(model).expanduser())
    if model.startswith(("/", ".", "~")) and not Path(name).is_dir():
        raise UserError(f"There is no folder {model} to load a reward model from.")
    check_not_run_or_checkpoint(name)
    name = str(Path(name).absolute()) if Path(name).is_dir() else name
    try:
        if find_adapter_config_file(name):
            return _inspect_adapter(name)
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except UserError:
        raise
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the reward model {model!r}. {brief(error)}") from None
    if config.architectures and not names_classifier(config):
        raise UserError(f"{model} is a {config.architectures[0]}, not a sequence classifier, so it gives no score.")
    return ClassifierSource(name, config, tokenizer)


def _inspect_adapter(name: str) -> ClassifierSource:
    source = inspect_as_classifier(name)
    if source.has_new_head:
        raise UserError(
            f"{name} is an adapter that holds no head, and its base {source.base} has none, so its scores would be "
            "random. A reward model's adapter is trained with task_type SEQ_CLS."
        )
    return ClassifierSource(name, source.config, source.tokenizer, adapted=source)


def input_limit(model: Any, tokenizer: Any) -> int | None:
    """The most tokens that a classifier, or its tokenizer, says it takes. The model need have no weights."""
    positions = context_length(model.config)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    reserved = getattr(table, "padding_idx", None)
    if positions and reserved is not None:
        positions -= reserved + 1  # RoBERTa counts from after its pad id
    stated = (positions, tokenizer.model_max_length)
    return min((limit for limit in stated if limit and limit < _NO_LIMIT), default=None)


class Classifier:
    """A loaded sequence classifier that scores texts in batches.

    Padding goes on the right, which keeps every position. A model that padding still disturbs is not batched.
    """

    def __init__(self, source: ClassifierSource, device: torch.device, precision: Precision, tokens: int | None):
        """`tokens` bounds a batch, padding included."""
        dtype = DTYPES[precision]
        self._source = source
        self._device = device
        self._model = _load(source, dtype).to(device)
        self._is_closed = False
        self._budget = tokens or (_TOKENS_ON_A_CPU if device.type == "cpu" else _TOKENS_ON_A_GPU)
        texts = ["A probe, which is long enough to need padding beside it. " * 4, "So it is.", "No"]
        probe = source.tokenizer(texts, truncation=True, max_length=min(self.limit or 32, 32))["input_ids"]
        self._probe = [Encoding(tuple(ids)) for ids in probe]
        linears = [module for module in self._model.modules() if type(module) is nn.Linear][-_LAST_LINEARS:]
        self._forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {
            layer: partial(_at_first_token, layer) for layer in linears if self._needs_first_token_only(layer)
        }
        if linears and linears[-1].out_features == source.config.num_labels:
            self._forwards[linears[-1]] = partial(in_fp32, linears[-1])
        self._lane_count = min(torch.get_num_threads(), _MOST_LANES) if device.type == "cpu" else 1
        self._lanes = cpu_lanes(self._lane_count)
        if not self._ignores_padding(_TOLERANCE[dtype]):
            self._budget = 0

    @property
    def is_batched(self) -> bool:
        return self._budget > 0

    @property
    def limit(self) -> int | None:
        return input_limit(self._model, self._source.tokenizer)

    def logits(self, encodings: Sequence[Encoding]) -> list[Tensor | Exception]:
        """For each text its logits, [labels], or the error with which the model refused it.

        Equal texts are scored once: rounding differs by place in a batch, and would become an advantage or break a tie.
        """
        distinct = sorted(set(encodings), key=lambda text: (-len(text.ids), text))
        batches = list(self._batches(distinct))
        # A batch on each core is much faster than every core on each batch, given enough batches to share out.
        uses_lanes = self._lane_count > 1 and len(batches) >= 2 * self._lane_count
        map_batches = self._lanes.map if uses_lanes else map
        with replaced(self._forwards), self._pad_id_for(distinct):
            results = chain.from_iterable(map_batches(self._try, batches))
            found = dict(zip(distinct, results, strict=True))
        return [found[encoding] for encoding in encodings]

    def close(self) -> None:
        """Makes a call of `logits` on another thread end after the batches under way."""
        self._is_closed = True
        self._lanes.shutdown(wait=False)

    @contextmanager
    def _pad_id_for(self, encodings: Sequence[Encoding]) -> Iterator[None]:
        """A block in which the model has a pad id. One that has none gets an id that ends none of these texts.

        A decoder is read at its last token that is not the pad id.
        """
        config = self._model.config.get_text_config()
        last_ids = {text.ids[-1] for text in encodings}
        own = getattr(config, "pad_token_id", None)
        if (own is None or own < 0) and self._budget:
            config.pad_token_id = next(free for free in count() if free not in last_ids)
        try:
            yield
        finally:
            config.pad_token_id = own

    def _batches(self, longest_first: Sequence[Encoding]) -> Iterator[list[Encoding]]:
        """Cuts the texts into batches that stay within the budget of tokens, and have little padding."""
        batch: list[Encoding] = []
        padding = 0
        slack = _MOST_PADDING * self._budget
        for encoding in longest_first:
            longest = batch[0] if batch else encoding
            width = len(longest.ids)
            padding += width - len(encoding.ids)
            if batch and ((len(batch) + 1) * width > self._budget or padding > slack):
                yield batch
                batch = []
                padding = 0
            batch.append(encoding)
        if batch:
            yield batch

    def _try(self, batch: Sequence[Encoding]) -> list[Tensor | Exception]:
        """The logits of a batch. If it fails, each text is tried alone, and one that fails then gets its error."""
        if self._is_closed:
            raise CancelledError
        try:
            return list(self._forward(batch))
        except Exception as error:  # out of memory; or BART, which wants as many EOS tokens in every row
            if len(batch) == 1:
                return [error.with_traceback(None)]
        return [result for encoding in batch for result in self._try([encoding])]

    @torch.inference_mode()
    def _forward(self, batch: Sequence[Encoding]) -> Tensor:
        pad = getattr(self._model.config.get_text_config(), "pad_token_id", None)
        width = max(len(text.ids) for text in batch)

        def padded(rows: list[tuple[int, ...]], filler: Any) -> Tensor:
            return torch.tensor([[*row, *[filler] * (width - len(row))] for row in rows], device=self._device)

        inputs = {
            "input_ids": padded([text.ids for text in batch], filler=pad),
            "attention_mask": padded([(1,) * len(text.ids) for text in batch], filler=0),
        }
        if batch[0].types:
            inputs["token_type_ids"] = padded([text.types for text in batch], filler=0)
        return self._model(**inputs).logits.float().cpu()

    def _needs_first_token_only(self, layer: nn.Linear) -> bool:
        """Whether only this layer's output at the first token reaches the logits, as a NaN at the others shows.

        Most encoders are read at their first token, so most of their last layer's work can be skipped.
        """

        def poisoned(inputs: Tensor) -> Tensor:
            outputs = nn.Linear.forward(layer, inputs)
            if outputs.ndim != 3:  # its second dimension is not the tokens, as in DeepSeek's latent attention
                return outputs * math.nan
            outputs[:, 1:, :] = math.nan
            return outputs

        with replaced({layer: poisoned}), self._pad_id_for(self._probe):
            return all(isinstance(logits, Tensor) and logits.isfinite().all() for logits in self._try(self._probe))

    def _ignores_padding(self, tolerance: float) -> bool:
        """Whether texts get the same logits in a padded batch as alone."""
        try:
            alone = torch.cat([self._forward([encoding]) for encoding in self._probe])
            with replaced(self._forwards), self._pad_id_for(self._probe):
                together = self._forward(self._probe)
        except Exception:  # scoring shows the cause, if it lasts
            return False
        return bool((together - alone).abs().max() <= tolerance * alone.abs().max())


def _load(source: ClassifierSource, dtype: torch.dtype) -> Any:
    """The transformers model. An adapter's layers are inside it, and are not merged, which would round them away."""
    if source.adapted:
        model = with_adapter(load_base(source.adapted, dtype), source.adapted, adapter=None).get_base_model()
    else:
        model = _load_whole(source, dtype)
    model.config.get_text_config().use_cache = False
    return model.eval()


def _load_whole(source: ClassifierSource, dtype: torch.dtype) -> Any:
    try:
        model, report = AutoModelForSequenceClassification.from_pretrained(
            source.name, dtype=dtype, trust_remote_code=False, use_kernels=False, output_loading_info=True
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"Cannot load the reward model {source.name}. {brief(error)}") from None
    missing = sorted(report["missing_keys"])
    if missing:
        raise UserError(f"{source.name} has no weights for {', '.join(missing[:3])}, so its scores would be random.")
    return model


def _at_first_token(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """Runs a layer on the first token of [batch, tokens, width], and gives every token that result."""
    return nn.Linear.forward(layer, inputs[:, :1].contiguous()).repeat(1, inputs.shape[1], 1)
