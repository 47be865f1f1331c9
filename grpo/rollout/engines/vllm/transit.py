"""Where an adapter's files wait for the servers: in a folder, or in this process's memory."""

import ctypes
import os
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import Protocol

import safetensors.torch

from grpo.models.weights import Named
from grpo.runtime.private_folder import PrivateFolder

_MFD_CLOEXEC = 1


class MemoryFile:
    """A file in memory, which this user's processes can open at `path`, and no others.

    It takes no room in /dev/shm, of which a container has 64 MB, and it is freed however this process ends.
    """

    def __init__(self, content: bytes = b"") -> None:
        # Not `os.memfd_create`, which a Python that was built for an old glibc lacks. Conda's is one.
        descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"grpo-weights", _MFD_CLOEXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._file = os.fdopen(descriptor, "wb")
        self._file.write(content)
        self._file.flush()
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"

    def close(self) -> None:
        self._file.close()


class Transit(Protocol):
    """A folder for files that the servers read."""

    @property
    def folder(self) -> Path: ...

    def save(self, tensors: Named, path: Path) -> None:
        """Makes a safetensors file somewhere under `folder`. It lasts until it is deleted there."""

    def close(self) -> None:
        """Frees whatever it holds."""


class FolderTransit:
    """The `Transit` of ordinary files, in a folder that its caller clears."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def save(self, tensors: Named, path: Path) -> None:
        safetensors.torch.save_file(tensors, path)

    def close(self) -> None:
        """Does nothing."""


class MemoryTransit:
    """The `Transit` for servers on this machine. Its private folder has only links to the tensors' files."""

    def __init__(self) -> None:
        self._resources = ExitStack()
        self._files: dict[Path, MemoryFile] = {}  # by their links

    @cached_property
    def folder(self) -> Path:
        return self._resources.enter_context(closing(PrivateFolder())).path

    def save(self, tensors: Named, path: Path) -> None:
        self._free_deleted()
        self._files[path] = MemoryFile(safetensors.torch.save(tensors))
        path.symlink_to(self._files[path].path)

    def close(self) -> None:
        self._resources.close()
        self._free_deleted()

    def _free_deleted(self) -> None:
        for link in [link for link in self._files if not link.is_symlink()]:
            self._files.pop(link).close()
