"""Lets a CPU stand for a GPU: one that must not be waited for, and that replays graphs."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from grpo.control import devices

aten = torch.ops.aten


def stand_for_a_gpu(monkeypatch):
    """Returns the graphs that are then recorded."""
    graphs = []
    stream = SimpleNamespace(wait_stream=lambda _: None)
    monkeypatch.setattr(devices, "runs_ahead", lambda _: True)
    fakes = {
        "Stream": lambda _: stream,
        "current_stream": lambda _: stream,
        "stream": nullcontext,
        "device": nullcontext,
        "CUDAGraph": Graph,
        "graph": lambda graph, **_: graphs.append(graph) or graph,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    return graphs


class Graph(TorchDispatchMode):
    """As a CUDA graph, it keeps operators with their very tensors and numbers, and recording it changes nothing."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.replays = 0
        self._overwritten = []

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert not waits(operator, args), f"{operator} cannot be recorded"
        schema = operator._schema.arguments
        given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
        written = [given.get(one.name) for one in schema if one.alias_info and one.alias_info.is_write]
        self._overwritten += [(tensor, tensor.clone()) for tensor in tensors(written)]
        result = operator(*args, **kwargs)
        self.calls.append((operator, args, kwargs, result))
        return result

    def __exit__(self, *error):
        super().__exit__(*error)
        for tensor, before in reversed(self._overwritten):
            with torch.inference_mode():
                tensor.copy_(before)

    def replay(self):
        self.replays += 1
        for operator, args, kwargs, result in self.calls:
            for kept, new in zip(tensors(result), tensors(operator(*args, **kwargs)), strict=True):
                if kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def waits(operator, args):
    """Whether the host needs a value, or a shape that depends on values."""
    if operator.overloadpacket in (aten.index, aten.index_put_, aten.index_put):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    checks_values = operator.overloadpacket in (aten.normal, aten.multinomial, aten.item, aten.is_nonzero)
    return checks_values or not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(
        operator.tags
    )


@contextmanager
def counting_waits():
    """Gives a list of what would have made the host wait."""
    seen = []

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
            seen.extend([operator] * waits(operator, args))
            return operator(*args, **kwargs or {})

    class Transfers(TorchFunctionMode):
        def __torch_function__(self, function, _types, args=(), kwargs=None):
            seen.extend([function] * (function in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu)))
            return function(*args, **kwargs or {})

    with Transfers(), Operators():
        yield seen
