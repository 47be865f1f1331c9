"""`grpo train-reward`: trains a Bradley-Terry reward model on preferences."""

from collections.abc import Sequence

from grpo.cli.flags import parse_flags
from grpo.cli.training import flags_over_file, prepare_process
from grpo.runtime.config import validate
from grpo.trainer.supervised.reward_config import RewardTrainingConfig


def read_config(argv: Sequence[str]) -> RewardTrainingConfig:
    file, flags = parse_flags(RewardTrainingConfig, "grpo train-reward", argv)
    return validate(RewardTrainingConfig, flags_over_file(flags, file))


def train_reward(argv: Sequence[str]) -> None:
    config = read_config(argv)
    prepare_process()

    from grpo.trainer.supervised.reward import RewardObjective
    from grpo.trainer.supervised.trainer import SupervisedTrainer

    SupervisedTrainer(config, RewardObjective).train()
