"""Where a step's time goes. Code names its phases, which cost next to nothing unless someone is timing them."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from grpo.runtime.console import warn
from grpo.runtime.errors import brief

# Phases run on other threads than the one that times them, and may begin before a clock does or end after it.
_lock = threading.RLock()
_clocks: list["_Clock"] = []
_under_way: Counter[str] = Counter()


class _Clock:
    """Times the phases of one `timed` block. On a GPU its marks are events in the stream, so the host never waits."""

    def __init__(self, device: Any) -> None:
        import torch

        self.label = torch.profiler.record_function
        self.marks: dict[str, list[Any]] = defaultdict(list)  # for each phase: a start, its end, the next start...
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._new_event = lambda: torch.cuda.Event(enable_timing=True)
        self._origin = self.mark()

    def mark(self) -> Any:
        return self._stream.record_event(self._new_event()) if self._stream else time.perf_counter()

    def toggle(self, name: str) -> None:
        """Starts timing a phase, or stops."""
        self.marks[name].append(self.mark())

    def seconds(self, name: str) -> float:
        times = [self._read(mark) for mark in self.marks[name]]
        return sum(times[1::2]) - sum(times[::2])

    def _read(self, mark: Any) -> float:
        """A mark as seconds since the clock was made."""
        if not self._stream:
            return mark - self._origin
        mark.synchronize()
        return self._origin.elapsed_time(mark) / 1000


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Counts the block's time under `name`. Blocks of one name that overlap, as concurrent rewards do, count once."""
    with _lock:
        label = _clocks[-1].label(name) if _clocks else nullcontext()
        if not _under_way[name]:
            _toggle(name)
        _under_way[name] += 1
    try:
        with label:
            yield
    finally:
        with _lock:
            _under_way[name] -= 1
            if not _under_way[name]:
                _toggle(name)


def _toggle(name: str) -> None:
    for clock in _clocks:
        clock.toggle(name)


def _running_phases() -> list[str]:
    return [name for name, blocks in _under_way.items() if blocks]


@contextmanager
def timed(prefix: str, device: Any, times: dict[str, float]) -> Iterator[None]:
    """Writes the block's seconds to `times[prefix]`, and below that name those that each phase spent within it."""
    began = time.perf_counter()
    clock = _Clock(device)
    with _lock:
        _clocks.append(clock)
        for name in _running_phases():
            clock.toggle(name)
    try:
        yield
    finally:
        with _lock:
            _clocks.remove(clock)
            for name in _running_phases():
                clock.toggle(name)
    phases = {f"{prefix}/{name}": clock.seconds(name) for name in clock.marks}
    times |= {prefix: time.perf_counter() - began, **phases}


@contextmanager
def traced(path: Path | None) -> Iterator[None]:
    """Writes PyTorch's trace of the block, if there is a path."""
    if path is None:
        yield
        return
    import torch

    with torch.profiler.profile() as profile:
        yield
    try:
        path.parent.mkdir(exist_ok=True)
        profile.export_chrome_trace(str(path))
    except (OSError, RuntimeError) as error:  # the weights have moved, so failing here would lose the step
        warn(f"Cannot write {path}. {brief(error)}")
