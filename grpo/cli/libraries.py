"""Imports the heavy libraries for a command. A program that calls the Python API keeps their bars and notices."""

import logging

from grpo.runtime.console import say_loading

# For each logger, the first words of the notices that are hidden. Any other gets through.
_NEEDLESS_NOTICES = {
    # PEFT imports bitsandbytes for any adapter, and training never uses this kernel.
    "bitsandbytes.backends.cpu.ops": ("Failed to load CPU gemm_4bit_forward",),
    # Accelerate imports DeepSpeed to save any model, and a run names its own device.
    "DeepSpeed": ("Setting accelerator to CPU",),
}


def load_libraries() -> None:
    """Imports them, and turns off their needless notices and their progress bars, which would run through ours."""
    say_loading("PyTorch and transformers")
    for logger in _NEEDLESS_NOTICES:
        logging.getLogger(logger).addFilter(_is_worth_showing)

    import datasets
    import transformers

    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()


def _is_worth_showing(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith(_NEEDLESS_NOTICES[record.name])
