"""Our gradient under `from_trl`, beside that of TRL's own trainer on the same responses and rewards."""

import pytest
import torch
import trl
from datasets import Dataset
from transformers import TrainerCallback

from grpo import GRPOConfig, GRPOTrainer
from tests.runs import ROWS, low_ids, metrics, rollouts
from tests.tiny import make_model, make_tokenizer

# Two updates on one batch, so that the second has ratios to clip. Such an epsilon makes Adam smooth in the gradient.
SETTINGS = {
    "max_steps": 2,
    "num_iterations": 2,
    "num_generations": 4,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 3,
    "max_completion_length": 8,
    "temperature": 0.8,
    "learning_rate": 0.3,
    "adam_epsilon": 1.0,
    "weight_decay": 0.05,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "epsilon": 0.05,
    "reward_weights": [1.0, 0.3],
    "shuffle_dataset": False,
    "save_strategy": "no",
    "gradient_checkpointing": False,
    "bf16": False,
    "use_cpu": True,
}
LOSSES = [
    {"loss_type": "grpo"},
    {"loss_type": "dapo", "epsilon_high": 0.1},
    {"loss_type": "dr_grpo", "scale_rewards": False},
    {"loss_type": "cispo", "epsilon_high": 1.05},
    {"loss_type": "grpo", "importance_sampling_level": "sequence"},
    {"loss_type": "bnpo", "per_device_train_batch_size": 12, "gradient_accumulation_steps": 1},
]
OPTIONS = [
    {"beta": 0.1, "use_bias_correction_kl": False},
    {"beta": 0.1, "mask_truncated_completions": True},
    {"loss_type": "grpo", "mask_truncated_completions": True},
    {"scale_rewards": "batch"},
    {"multi_objective_aggregation": "normalize_then_sum"},
    {"importance_sampling_level": "sequence"},
    {"entropy_coef": 0.05, "per_device_train_batch_size": 12, "gradient_accumulation_steps": 1},
]


def first_id_of_long_ones(completion_ids, **_):
    return [float(ids[0] % 3) if len(ids) > 1 else None for ids in completion_ids]


class Watch(TrainerCallback):
    """Moves the policy away from the KL reference, and keeps each update's gradient."""

    def on_train_begin(self, *_, model, optimizer, **__):
        noise = torch.Generator().manual_seed(0)
        self.gradients = []
        for weight in model.parameters():
            weight.data += 0.01 * torch.randn(weight.shape, generator=noise)

        def keep(*_):
            self.gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))

        getattr(optimizer, "optimizer", optimizer).register_step_pre_hook(keep)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Many tokens end a response, so lengths vary."""
    folder = tmp_path_factory.mktemp("model")
    made = make_model()
    tokenizer = make_tokenizer()
    stops = {tokenizer.eos_token_id, tokenizer.pad_token_id, *range(0, made.config.vocab_size, 6)}
    made.generation_config.eos_token_id = sorted(stops - {None})
    made.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize(
    "case",
    [*({**loss, "beta": beta} for loss in LOSSES for beta in (0, 0.1)), *OPTIONS],
    ids=lambda case: " ".join(f"{name}={value}" for name, value in case.items()),
)
def test_the_gradient_equals_trls(case, model, tmp_path):
    settings = SETTINGS | case
    rewards = [low_ids, first_id_of_long_ones]
    rows = Dataset.from_list(ROWS)
    args = GRPOConfig.from_trl(output_dir=tmp_path, **settings)
    args.scoring.workers = 0
    ours = Watch()
    GRPOTrainer(model, rewards, args, rows, callbacks=[ours]).train()
    sampled = rollouts(tmp_path)
    assert {one["finish_reason"] for one in sampled} == {"stop", "length"}
    assert metrics(tmp_path)[0]["clip_ratio/region_mean"] > 0

    def replay(prompts, trainer):
        assert prompts == [one["prompt"] for one in sampled]
        assert trainer.processing_class(prompts)["input_ids"] == [one["prompt_ids"] for one in sampled]
        return {name: [one[name] for one in sampled] for name in ("prompt_ids", "completion_ids", "logprobs")}

    args = trl.GRPOConfig(output_dir=str(tmp_path / "trl"), **settings)
    theirs = Watch()
    trl.GRPOTrainer(model, rewards, args, rows, callbacks=[theirs], rollout_func=replay).train()
    errors = [
        (mine - other).norm() / other.norm() for mine, other in zip(ours.gradients, theirs.gradients, strict=True)
    ]
    assert len(errors) == 2 and max(errors) < 5e-5
