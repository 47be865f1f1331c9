"""`grpo sft`: fine-tunes a language model on conversations, or on a run's best rollouts."""

from collections.abc import Sequence

from grpo.cli.flags import parse_flags
from grpo.cli.training import flags_over_file, prepare_process
from grpo.runtime.config import validate
from grpo.trainer.supervised.sft_config import SFTConfig


def read_config(argv: Sequence[str]) -> SFTConfig:
    file, flags = parse_flags(SFTConfig, "grpo sft", argv)
    return validate(SFTConfig, flags_over_file(flags, file))


def sft(argv: Sequence[str]) -> None:
    config = read_config(argv)
    prepare_process()

    from grpo.trainer.supervised.sft import SFTObjective
    from grpo.trainer.supervised.trainer import SupervisedTrainer

    SupervisedTrainer(config, SFTObjective).train()
