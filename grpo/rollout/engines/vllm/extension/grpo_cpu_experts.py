"""Lets vLLM's CPU build reload a mixture of experts. It imports nothing of ours.

That build packs the experts' weights for its kernel only when it makes the kernel. A reload leaves them unpacked, and
the server then samples from scrambled experts, with no error.
"""

from typing import Any


class ExpertReloading:
    """A class for `--worker-extension-cls`, whose method the server's workers then have."""

    def reload_with_experts(self: Any, **source: Any) -> None:
        """Drops the experts' kernels and reloads the weights. The kernels are then made again, as at the start."""
        for module in self.get_model().modules():
            method: Any = getattr(module, "quant_method", None)
            if hasattr(method, "moe_kernel"):
                method.moe_kernel = None
        self.reload_weights(**source)
