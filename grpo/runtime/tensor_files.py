"""Safetensors files that are written a tensor at a time, and read a span at a time.

The library's own writer wants all of a file's tensors in memory at once.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from safetensors import safe_open
from torch import Tensor

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_BLOCK_BYTES = 2**24  # large, since a thread in the background waits for the interpreter's lock after each block


def write_tensors(path: Path, layout: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Writes the file that `layout` describes, which may be `meta` tensors. `tensors` gives each one, on any device."""
    offsets = {}
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, like in sorted(layout.items(), key=lambda entry: -entry[1].itemsize):  # so that each is aligned
        offsets[name] = end
        end += like.nbytes
        header[name] = {"dtype": _DTYPES[like.dtype], "shape": list(like.shape), "data_offsets": [offsets[name], end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    with path.open("wb") as file:
        data_start = file.write(len(text).to_bytes(8, "little") + text)
        for name, tensor in tensors:
            if (tensor.dtype, tensor.shape) != (layout[name].dtype, layout[name].shape):
                raise ValueError(f"{name} is {tensor.dtype} {list(tensor.shape)}, and {path.name} has {header[name]}.")
            file.seek(data_start + offsets.pop(name))
            for block in _bytes_of(tensor).split(_BLOCK_BYTES):
                file.write(block.cpu().numpy().data)
            del tensor, block  # before the next is made
    if offsets:
        raise ValueError(f"{path.name} lacks {', '.join(offsets)}.")


def in_files(layout: Mapping[str, Tensor], bytes_per_file: int) -> list[dict[str, Tensor]]:
    """Shares tensors out among files, in order. One that is larger than a file has a file to itself."""
    files: list[dict[str, Tensor]] = []
    size = 0
    for name, tensor in layout.items():
        if not files or size + tensor.nbytes > bytes_per_file:
            files.append({})
            size = 0
        files[-1][name] = tensor
        size += tensor.nbytes
    return files


def empty_on_host(shape: Iterable[int], dtype: torch.dtype) -> Tensor:
    """NumPy asks the system for huge pages, which are much quicker to fill for the first time."""
    shape = tuple(shape)
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(np.empty(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)


def checksum(path: Path) -> str:
    """A file's xxHash. A cryptographic hash would be slower than a disk."""
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def map_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, int]]:
    """A file's tensors, mapped, and the byte at which each starts.

    No page of them is touched. The library's loader touches each, which can make a gigabyte resident.
    """
    with safe_open(path, "numpy"), path.open("rb") as file:  # the library checks the header against the file
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    data = torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8)[8 + length :]
    dtypes = {code: dtype for dtype, code in _DTYPES.items()}
    tensors = {
        name: data[slice(*entry["data_offsets"])].view(dtypes[entry["dtype"]]).view(entry["shape"])
        for name, entry in header.items()
    }
    return tensors, {name: 8 + length + entry["data_offsets"][0] for name, entry in header.items()}


class StoredSpan(NamedTuple):
    """Some consecutive elements of a flattened tensor, and where their bytes start."""

    elements: range
    path: Path
    offset: int


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in files. It is small, and so can be sent to the ranks, which then read what they need."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    spans: tuple[StoredSpan, ...]

    def read(self, elements: range | None = None) -> Tensor:
        """These elements of the flattened tensor, or else all of it in its shape. No other byte is read."""
        if elements is None:
            return self.read(range(math.prod(self.shape))).view(self.shape)
        result = empty_on_host([len(elements)], self.dtype)
        for span in self.spans:
            start = max(elements.start, span.elements.start)
            stop = min(elements.stop, span.elements.stop)
            if start >= stop:
                continue
            target = _bytes_of(result[start - elements.start : stop - elements.start])
            with span.path.open("rb") as file:
                file.seek(span.offset + (start - span.elements.start) * self.dtype.itemsize)
                if file.readinto(target.numpy().data) != len(target):
                    raise OSError(f"{span.path} has been cut short.")
        return result


class StoredTensors(Mapping[str, Tensor]):
    """Tensors in mapped files, which outlive the files' deletion. One that is in parts is joined at each look-up.

    Attributes:
        places: Where each is, to learn its shape or read a span without touching the rest.
    """

    def __init__(self, places: dict[str, StoredTensor], parts: dict[str, list[Tensor]]) -> None:
        self.places = places
        self._parts = parts

    def __getitem__(self, name: str) -> Tensor:
        parts = self._parts[name]
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).view(self.places[name].shape)

    def __contains__(self, name: object) -> bool:
        return name in self.places

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)


def _bytes_of(tensor: Tensor) -> Tensor:
    flat = tensor.detach().contiguous().view(-1)
    return flat.as_strided([len(flat)], [1]).view(torch.uint8)  # a lone element counts as contiguous at any stride
