"""Imports the heavy libraries for a command. A program that calls the Python API keeps their bars and notices."""

import logging

from grpo.runtime.console import say_loading

# For each logger, how its notices begin that tell a user nothing. Any other gets through.
_IDLE_NOTICES = {
    # PEFT imports bitsandbytes for any adapter, and training never uses this kernel.
    "bitsandbytes.backends.cpu.ops": ("Failed to load CPU gemm_4bit_forward",),
    # Accelerate imports DeepSpeed to save any model, and a run names its own device.
    "DeepSpeed": ("Setting accelerator to CPU",),
}


def load_libraries() -> None:
    """Without their progress bars, which would run through ours, and without their idle notices."""
    say_loading("PyTorch and transformers")
    for logger in _IDLE_NOTICES:
        logging.getLogger(logger).addFilter(_tells_something)

    import datasets
    import transformers

    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()


def _tells_something(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith(_IDLE_NOTICES[record.name])
