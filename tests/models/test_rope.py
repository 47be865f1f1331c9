"""Position encodings that depend on a sequence's length, against the model's own pass over each token's context."""

import pytest
import torch

from grpo.models.packing import PADDING, pack
from grpo.runtime.errors import UserError
from tests import tiny
from tests.ranks.launching import launcher, make_project, run
from tests.runs import make_trainer, metrics, rollouts, train
from tests.servers import make_plan

SWITCH = 16
# With BOS, and 8 tokens for a response: before the switch, across it, from the very switch, and past it.
ROWS = [{"prompt": "x" * length} for length in (3, 11, 15, 16)]


def longrope_model(kind="phi3", switch=SWITCH):
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 4,
        "long_factor": [1.0, 4.0, 16.0, 40.0],
        "original_max_position_embeddings": switch,
    }
    return tiny.make_model(kind, original_max_position_embeddings=switch, rope_parameters=rope)


def saved(model, folder):
    model.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return str(folder)


def token_by_token(model, prompt_ids, ids):
    contexts = [torch.tensor([[*prompt_ids, *ids[:place]]]) for place in range(len(ids))]
    logprobs = [model(input_ids=context).logits[0, -1].log_softmax(-1) for context in contexts]
    return torch.stack(logprobs)[range(len(ids)), ids]


@pytest.mark.parametrize("kind", ["phi3", "llama"])
def test_a_response_that_crosses_the_switch_is_scored_as_it_was_sampled(kind, tmp_path):
    """Only Phi-3's own `generate` drops its cache at the switch."""
    model = longrope_model(kind)
    settings = {"data": {"chat": False}, "rollout": {"prompts_per_step": 4, "group_size": 2}, "max_steps": 1}
    train(saved(model, tmp_path / "base"), tmp_path / "run", rows=ROWS, **settings)
    rows = rollouts(tmp_path / "run")
    tokens = sum(len(row["completion_ids"]) for row in rows)
    assert any(len(row["prompt_ids"]) < SWITCH < len(row["prompt_ids"] + row["completion_ids"]) - 1 for row in rows)
    for row in rows:
        expected = token_by_token(model, row["prompt_ids"], row["completion_ids"])
        assert row["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
        (-row["advantage"] * expected.sum() / tokens).backward()
    (step,) = metrics(tmp_path / "run")
    assert step["sampling/logprob_gap"] < 1e-5
    assert step["grad_norm"] == pytest.approx(tiny.take_gradient(model).norm().item(), rel=1e-4)


def test_an_episodes_own_tokens_are_scored_on_their_side_of_the_switch():
    model = longrope_model()
    mask = [True, False, True, True, False, False, True, False]
    sample = tiny.make_sample(range(13), range(20, 28), mask)
    policy = tiny.make_policy(model)
    expected = token_by_token(model, range(13), list(range(20, 28)))[mask]
    torch.testing.assert_close(policy(pack([sample], 0)[0]).logprobs, expected, atol=1e-5, rtol=0)
    assert not len(policy(PADDING).logprobs)


def test_a_run_that_stays_within_the_switch_keeps_the_fast_path(tmp_path):
    base = saved(longrope_model(), tmp_path / "base")
    trainer = train(base, tmp_path / "run", rows=ROWS[:1], data={"chat": False}, max_steps=1)
    assert trainer._learner.sharding.policy.fast
    assert metrics(tmp_path / "run")[0]["sampling/logprob_gap"] < 1e-5
    with pytest.raises(UserError, match=r"LongRoPE.*when the trainer is made"):
        trainer.evaluate(ROWS)


def test_vllm_is_refused_only_for_a_run_that_can_pass_the_switch(tmp_path):
    """These plans are for sequences of up to 1,024 tokens."""
    assert make_plan(saved(longrope_model(switch=1024), tmp_path / "within")).context == 1024
    with pytest.raises(UserError, match=r"LongRoPE.*within 1023, lower rollout\.max_completion_length"):
        make_plan(saved(longrope_model(switch=1023), tmp_path / "past"))


def test_no_run_reaches_the_length_at_which_dynamic_scaling_starts(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0}
    base = saved(tiny.make_model(max_position_embeddings=20, rope_parameters=rope), tmp_path / "base")
    with pytest.raises(UserError, match="context of 20 tokens"):
        make_trainer(base, tmp_path / "run", rows=ROWS, rollout={"max_completion_length": 20})
    train(base, tmp_path / "run", rows=ROWS, data={"chat": False}, max_steps=1)
    assert max(len(row["prompt_ids"] + row["completion_ids"]) for row in rollouts(tmp_path / "run")) == 20
    assert metrics(tmp_path / "run")[0]["sampling/logprob_gap"] < 1e-5


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two ranks need two GPUs, or none")
def test_sharded_ranks_keep_in_step_across_the_switch(tmp_path):
    """Of the usual prompts, some end before a switch at 32, and some after it."""
    base = saved(longrope_model(switch=32), tmp_path / "base")
    run([*launcher("zero3"), *make_project(tmp_path, base, max_steps=1)], tmp_path)
    train(base, tmp_path / "alone", max_steps=1)
    (found,) = metrics(tmp_path / "run")
    (expected,) = metrics(tmp_path / "alone")
    assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3)
