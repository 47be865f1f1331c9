"""Where a step's time goes. Code names its phases, which cost nothing unless someone is timing them."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from grpo.runtime.console import warn
from grpo.runtime.errors import brief

_clocks: list["_Clock"] = []


class _Clock:
    """On a GPU its marks are events in the stream, so that timing never makes the host wait."""

    def __init__(self, device: Any) -> None:
        import torch

        self.label = torch.profiler.record_function
        self.spans: dict[str, list[tuple[Any, Any]]] = defaultdict(list)
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._new_event = lambda: torch.cuda.Event(enable_timing=True)
        self._origin = self.mark()

    def mark(self) -> Any:
        return self._stream.record_event(self._new_event()) if self._stream else time.perf_counter()

    def seconds(self, name: str) -> float:
        """Spans that overlap, as concurrent rewards do, count once."""
        total = reached = 0.0
        for start, end in sorted((self._read(start), self._read(end)) for start, end in self.spans[name]):
            total += max(0.0, end - max(start, reached))
            reached = max(reached, end)
        return total

    def _read(self, mark: Any) -> float:
        if not self._stream:
            return mark - self._origin
        mark.synchronize()
        return self._origin.elapsed_time(mark) / 1000


@contextmanager
def phase(name: str) -> Iterator[None]:
    if not (clocks := _clocks[-1:]):
        yield
        return
    (clock,), start = clocks, clocks[0].mark()
    with clock.label(name):
        yield
    clock.spans[name].append((start, clock.mark()))


@contextmanager
def timed(prefix: str, device: Any, times: dict[str, float]) -> Iterator[None]:
    """Writes the block's seconds to `times[prefix]`, and those of each phase that lay within it below that name."""
    began, clock = time.perf_counter(), _Clock(device)
    _clocks.append(clock)
    try:
        yield
    finally:
        _clocks.remove(clock)
    phases = {f"{prefix}/{name}": clock.seconds(name) for name in list(clock.spans)}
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
