"""Fifty SIGKILLs at seeded moments. `pytest -s` lists them, with the checkpoints that each left."""

import random
import signal

import pytest

from tests.faults.jobs import GRPO, SAC, Job
from tests.faults.processes import Kill
from tests.servers import TEMPERATURE
from tests.versions import (
    assert_each_token_is_of_its_version,
    assert_every_group_is_accounted_for,
    models_by_version,
)

pytestmark = pytest.mark.slow

BEGUN = r"os\.mkdir run/checkpoints/\.step"
WHOLE = r"os\.rename run/checkpoints/\.step"
IN_A_STEP = (".next_batch", ".collect", ".learn", ".record", "ranks._follow")


def moments(chance, kills, calls_in_a_step):
    """In turn early in a step, in writing a checkpoint, about an update, and about pruning. The last is in `final/`."""
    for number in range(kills - 1):
        yield [
            Kill(WHOLE, calls=chance.randrange(calls_in_a_step)),
            Kill(BEGUN, chance.randint(1, 2), file_operations=chance.randint(1, 9)),
            Kill("update", chance.randint(1, 3), calls=chance.randrange(calls_in_a_step // 20)),
            Kill(WHOLE, file_operations=chance.randint(1, 7)),
        ][number % 4]
    yield Kill(r"run/\.final\.partial", file_operations=chance.randint(2, 6))


def campaign(job, seed, kills, calls_in_a_step, *flags, ranks=1):
    """Yields after each kill."""
    newest = drafts_left = in_training = 0
    for moment in moments(random.Random(seed), kills, calls_in_a_step):
        victim = ranks - 1 if moment.after == "update" else 0  # only rank 0 writes files
        endings = [process.end() for process in job.start(*flags, fault=moment, victim=victim)]
        status, printed = endings.pop(victim)
        assert status == -signal.SIGKILL, (moment, printed)
        assert all(other == 1 for other, _ in endings), endings
        stack, steps = printed.partition("Killed in")[2].split(), job.checkpoints.steps()
        print(moment, steps[-3:], *stack[3:7])
        assert {"base.train", "gym_run.train"} & set(stack), printed
        drafts_left += "checkpoint.save" in stack and any(job.checkpoints.root.glob(".step-*.partial"))
        in_training += any(frame.endswith(IN_A_STEP) for frame in stack)
        assert max(steps, default=0) >= newest
        newest = max(steps, default=0)
        for step in steps:
            job.checkpoints.load(step)
        yield
    assert drafts_left >= 2 and in_training >= 2
    job.finish(*flags)


@pytest.mark.parametrize(
    ("seed", "kills", "ranks", "settings"),
    [
        (0, 11, 1, {"loss": {"beta": 0.1}, "optim": {"lr_scheduler_type": "cosine"}}),
        (1, 8, 1, {"lora": {"rank": 2}, "curriculum": {"sampler": "learnability", "num_batch": 3}}),
        (2, 9, 2, {}),
    ],
    ids=["all weights", "an adapter and a curriculum", "two ranks"],
)
def test_a_local_run_ends_bit_for_bit_as_an_unbroken_one(tiny_model, tmp_path, seed, kills, ranks, settings):
    job = GRPO(tmp_path, tiny_model, 3 * kills, ranks, **settings)
    list(campaign(job, seed, kills, 40_000, ranks=ranks))
    job.assert_nothing_is_lost()


def test_an_asynchronous_vllm_run_accounts_for_every_group(served_model, server, tmp_path):
    rollout = {"temperature": TEMPERATURE, "vllm": {"urls": [server]}, "max_completion_length": 12}
    job, held = GRPO(tmp_path, served_model, 14, rollout=rollout, optim={"learning_rate": 1e-3}), 0
    for _ in campaign(job, 3, 8, 20_000, "--save_steps", 1, "--save_total_limit", "null"):
        held += sum(len(job.checkpoints.load(at)["scheduler"]["buffer"]["groups"]) for at in job.checkpoints.steps())
    assert held
    Job.assert_nothing_is_lost(job)
    assert_every_group_is_accounted_for(job.run)
    assert_each_token_is_of_its_version(job.run, models_by_version(served_model, job.run))


def test_a_sac_run_keeps_every_saved_transition(tmp_path):
    job = SAC(tmp_path, 50)
    saved = [job.transitions(step) for _ in campaign(job, 4, 14, 2000) for step in job.checkpoints.steps()[-1:]]
    job.assert_nothing_is_lost()
    assert all(rows == job.transitions(50)[: len(rows)] for rows in saved)
