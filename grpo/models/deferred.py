"""Tensors that stay in their safetensors files until their values are needed, so that a rank reads only its shard.

Transformers loads a model from them as from any tensors, and PEFT adapts it. So names, fused experts, tied weights,
buffers and random draws are those of one process. A view, cast, stack or concatenation is only noted, and is done
later, on the rows that are asked for. Any other operation reads its arguments, and keeps those that it writes to.

Files are read and not mapped, since a mapped page counts as the rank's memory.
"""

import json
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_BLOCK_ELEMENTS = 2**20
_ELEMENTWISE = (aten.detach.default, aten.alias.default, aten.clone.default, aten._to_copy.default)
_JOINS = (aten.cat.default, aten.stack.default)


@contextmanager
def deferring_reads() -> Iterator[None]:
    """A block in which `from_pretrained` leaves the matrices of safetensors files unread, on this thread alone."""
    thread = threading.get_ident()

    def open_file(*arguments: Any, **keywords: Any) -> Any:
        return (_DeferringFile if threading.get_ident() == thread else safe_open)(*arguments, **keywords)

    with patch("transformers.modeling_utils.safe_open", open_file), _ReadingAssigned():
        yield


def blocks(tensor: Tensor, span: range) -> Iterator[Tensor]:
    """These elements of any flattened tensor, in order, a few at a time. Only their rows are read from a file."""
    if not span:
        return
    if not isinstance(tensor, DeferredTensor) or not tensor.has_rows:
        yield from values_of(tensor).reshape(-1)[span.start : span.stop].split(_BLOCK_ELEMENTS)
        return
    width = math.prod(tensor.shape[1:])
    rows = range(span.start // width, math.ceil(span.stop / width))
    step = max(1, _BLOCK_ELEMENTS // width)
    for first in rows[::step]:
        block = tensor.recipe.rows(slice(first, min(first + step, rows.stop))).reshape(-1)
        offset = first * width
        yield block[max(span.start - offset, 0) : span.stop - offset]


def copy_span(target: Tensor, tensor: Tensor, start: int = 0) -> None:
    """Fills the contiguous `target` with the elements of any flattened tensor from `start` on."""
    rest = target.detach().view(-1)
    for block in blocks(tensor, range(start, start + len(rest))):
        rest[: len(block)].copy_(block)
        rest = rest[len(block) :]


def values_of(tensor: Tensor) -> Tensor:
    """Any tensor as a plain one, without a gradient."""
    return tensor.recipe.whole(tensor.storage_cell) if isinstance(tensor, DeferredTensor) else tensor.detach()


def set_values(tensor: Tensor, values: Tensor) -> None:
    """Gives a parameter or buffer plain values. It stays the same object, deferred or not, and so stays tied."""
    if not isinstance(tensor, DeferredTensor):
        tensor.data = values
    elif isinstance(tensor, nn.Parameter):
        torch.utils.swap_tensors(tensor, nn.Parameter(values, tensor.requires_grad))
    else:
        torch.utils.swap_tensors(tensor, values.detach())


def read_onto(model: nn.Module, device: torch.device) -> None:
    """Reads all of a model's deferred weights to a device, without a whole copy on the host."""
    for weight in model.parameters():
        if isinstance(weight, DeferredTensor):
            values = torch.empty(weight.shape, dtype=weight.dtype, device=device)
            copy_span(values, weight)
            set_values(weight, values)


@dataclass(frozen=True, eq=False)
class _Recipe:
    """How to get a tensor's values. This base class is for values that are already in their `_Cell`."""

    outline: Tensor  # on `meta`

    @property
    def has_rows(self) -> bool:
        """Whether `rows` can make some rows without the others."""
        return False

    def rows(self, rows: slice) -> Tensor:
        return self.whole()[rows]

    def whole(self, cell: "_Cell | None" = None) -> Tensor:
        """All the values. They are a view of the cell's, if it holds any."""
        if cell and cell.recipe is self and cell.value is not None:
            return cell.value
        return self._make(cell)

    def _make(self, cell: "_Cell | None") -> Tensor:
        raise NotImplementedError


@dataclass(eq=False)
class _Cell:
    """The storage that a deferred tensor shares with its views. It holds values only once one of them is written to."""

    recipe: _Recipe
    value: Tensor | None = None


@dataclass(frozen=True, eq=False)
class _Read(_Recipe):
    """A tensor in a file."""

    path: Path
    offset: int  # in bytes

    @property
    def has_rows(self) -> bool:
        return True

    def rows(self, rows: slice) -> Tensor:
        count, *others = self.outline.shape
        chosen = range(count)[rows]
        values = torch.empty(len(chosen), *others, dtype=self.outline.dtype, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.offset + chosen.start * math.prod(others) * values.itemsize)
            if file.readinto(values.view(-1).view(torch.uint8).numpy().data) != values.nbytes:
                raise OSError(f"{self.path} has become shorter since it was opened.")
        return values

    def _make(self, cell: _Cell | None) -> Tensor:
        return self.rows(slice(None))


@dataclass(frozen=True, eq=False)
class _Operation(_Recipe):
    """An operator's result, with recipes in the place of its tensor arguments."""

    operator: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any] = field(default_factory=dict)
    index: int | None = None  # among its results, if it has several

    @property
    def has_rows(self) -> bool:
        inputs = [leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, _Recipe)]
        return self._stacks_rows or (self._keeps_rows and all(recipe.has_rows for recipe in inputs))

    def rows(self, rows: slice) -> Tensor:
        if self._stacks_rows:
            return torch.stack([recipe.whole() for recipe in self.arguments[0][rows]])
        arguments = tree_map_only(_Recipe, lambda recipe: recipe.rows(rows), self.arguments)
        return self.operator(*arguments, **self.keywords)

    @property
    def _dims(self) -> list[int]:
        """Those that a join or a transpose works on."""
        return [dim % self.outline.ndim for dim in self.arguments[1:] or [0]]

    @property
    def _stacks_rows(self) -> bool:
        return self.operator is aten.stack.default and self._dims == [0]

    @property
    def _keeps_rows(self) -> bool:
        """Whether each row of the result is made of the same row of the arguments."""
        return self.operator in _ELEMENTWISE or (self.operator in (*_JOINS, aten.transpose.int) and 0 not in self._dims)

    def _make(self, cell: _Cell | None) -> Tensor:
        shared = cell if self.operator.is_view else None  # a copy has the values of when it was made
        arguments = tree_map_only(_Recipe, lambda recipe: recipe.whole(shared), self.arguments)
        result = self.operator(*arguments, **self.keywords)
        return result if self.index is None else result[self.index]


class DeferredTensor(Tensor):
    """A tensor on the host that takes no memory."""

    recipe: _Recipe
    storage_cell: _Cell

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, recipe: _Recipe, cell: _Cell | None = None) -> "DeferredTensor":
        like = recipe.outline
        tensor = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=torch.device("cpu")
        )
        tensor.recipe = recipe
        tensor.storage_cell = cell or _Cell(recipe)
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeferredTensor({tuple(self.shape)}, {self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.detach().clone()
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    @property
    def has_rows(self) -> bool:
        """Whether some of its rows can be read without the others."""
        return self.storage_cell.value is None and self.recipe.has_rows

    @property
    def data(self) -> Tensor:
        return DeferredTensor(self.recipe, self.storage_cell)

    @data.setter
    def data(self, values: Tensor) -> None:
        if not isinstance(values, DeferredTensor):
            recipe = _Recipe(values.detach().to("meta"))
            values = DeferredTensor(recipe, _Cell(recipe, values.detach()))
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        self.recipe = values.recipe
        self.storage_cell = values.storage_cell

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func.is_view or _is_deferred_copy(func, args, kwargs):
            return _noted(func, args, kwargs)
        if func is aten.equal.default and all(isinstance(tensor, cls) for tensor in args):
            return _are_equal(*args)
        for written in _written_to(func, args, kwargs):
            cell = written.storage_cell
            cell.value = cell.recipe.whole(cell)
        plain_args, plain_kwargs = tree_map_only(cls, values_of, (args, kwargs))
        return func(*plain_args, **plain_kwargs)


def _is_deferred_copy(operator: Any, arguments: Any, keywords: dict[str, Any]) -> bool:
    if operator not in (*_ELEMENTWISE, *_JOINS, aten._unsafe_view.default):
        return False
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
    are_unread = all(isinstance(tensor, DeferredTensor) and tensor.storage_cell.value is None for tensor in tensors)
    return are_unread and torch.device(keywords.get("device") or "cpu").type == "cpu"


def _noted(operator: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """The operator's result or results, deferred."""
    recipes = tree_map_only(DeferredTensor, lambda tensor: tensor.recipe, tuple(arguments))
    outlines = tree_map_only(_Recipe, lambda recipe: recipe.outline, recipes)
    result = operator(*outlines, **{key: value for key, value in keywords.items() if key != "device"})
    cell = arguments[0].storage_cell if operator.is_view else None
    if isinstance(result, Tensor):
        return DeferredTensor(_Operation(result, operator, recipes, keywords), cell)
    return [DeferredTensor(_Operation(one, operator, recipes, keywords, at), cell) for at, one in enumerate(result)]


def _written_to(operator: Any, arguments: Any, keywords: dict[str, Any]) -> list[DeferredTensor]:
    declared = operator._schema.arguments
    given = dict(zip((one.name for one in declared), arguments, strict=False)) | keywords
    written = [given.get(one.name) for one in declared if one.alias_info and one.alias_info.is_write]
    return [tensor for tensor in tree_leaves(written) if isinstance(tensor, DeferredTensor)]


def _are_equal(first: DeferredTensor, second: DeferredTensor) -> bool:
    """Transformers compares a tied head with the embeddings if the file has both, and these are its largest tensors."""
    if first.shape != second.shape:
        return False
    if not (first.has_rows and second.has_rows):
        return torch.equal(values_of(first), values_of(second))
    everything = range(first.numel())
    return all(map(torch.equal, blocks(first, everything), blocks(second, everything)))


class _ReadingAssigned(TorchFunctionMode):
    """Reads a deferred tensor that becomes the `data` of a plain one, which would otherwise have no storage."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__ and not isinstance(args[0], DeferredTensor):  # type: ignore[attr-defined]
            args = (args[0], values_of(args[1]))
        return func(*args, **(kwargs or {}))


class _DeferringFile:
    """A `safe_open` whose slices of floating-point matrices are deferred tensors."""

    def __init__(self, path: str, *arguments: Any, **keywords: Any) -> None:
        self._file = safe_open(path, *arguments, **keywords | {"backend": "pread"})  # it checks the header
        self._path = Path(path)
        with self._path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            self._header = json.loads(file.read(size))
        self._start = 8 + size

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> "_DeferringFile":
        return self

    def __exit__(self, *error: Any) -> None:
        self._file.__exit__(*error)

    def get_slice(self, name: str) -> Any:
        entry = self._header[name]
        if len(entry["shape"]) < 2 or entry["dtype"] not in _DTYPES:
            return self._file.get_tensor(name)
        outline = torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]], device="meta")
        return DeferredTensor(_Read(outline, self._path, self._start + entry["data_offsets"][0]))
