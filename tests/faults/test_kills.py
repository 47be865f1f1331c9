"""SIGKILLs at seeded moments. `pytest -s` lists them, with the checkpoints that each left."""

import random
import signal
from itertools import chain, count, islice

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
A_PART = r"open .*run/checkpoints/\.step.*/part-.* w"
IN_A_STEP = (".next_batch", ".collect", ".learn", ".record", "ranks._follow")
IN_A_SAVE = ("checkpoint.", "parts.")


def moments(chance, kills, calls_in_a_step, ranks, saves_in_background):
    """Each with the rank to kill: in a step, about an update, and at each stage of a save. The last is in `final/`."""
    last = ranks - 1

    def one_of_each():
        if saves_in_background:  # in the step after a save, in a rank's file, before the renaming, and in the snapshot
            yield Kill("^collect", 3, calls=chance.randrange(calls_in_a_step)), 0
            yield Kill(A_PART, chance.randint(1, 2), calls=chance.randrange(300), in_background=True), last
            yield Kill(A_PART, chance.randint(1, 2), file_operations=chance.randint(1, 12), in_background=True), 0
            yield Kill(BEGUN, calls=chance.randrange(3000)), 0
        else:
            yield Kill(WHOLE, calls=chance.randrange(calls_in_a_step)), 0
            yield Kill(BEGUN, chance.randint(1, 2), file_operations=chance.randint(1, 9)), 0
        yield Kill("update", chance.randint(1, 3), calls=chance.randrange(calls_in_a_step // 20)), last
        yield Kill(WHOLE, file_operations=chance.randint(1, 7), in_background=saves_in_background), 0  # about pruning

    yield from islice(chain.from_iterable(one_of_each() for _ in count()), kills - 1)
    yield Kill(r"run/\.final\.partial", file_operations=chance.randint(2, 6)), 0


def campaign(job, seed, kills, calls_in_a_step, *flags, ranks=1):
    """Yields after each kill."""
    newest = drafts_left = in_training = in_background = 0
    for moment, victim in moments(random.Random(seed), kills, calls_in_a_step, ranks, isinstance(job, GRPO)):
        endings = [process.end() for process in job.start(*flags, fault=moment, victim=victim)]
        status, printed = endings.pop(victim)
        assert status == -signal.SIGKILL, (moment, printed)
        assert all(other == 1 for other, _ in endings), endings
        stack, steps = printed.partition("Killed in")[2].split(), job.checkpoints.steps()
        print(moment, f"rank {victim}", steps[-3:], *stack[3:7])
        assert ({"thread._worker"} if moment.in_background else {"base.train", "gym_run.train"}) & set(stack), printed
        was_saving = any(frame.startswith(IN_A_SAVE) for frame in stack)
        drafts_left += was_saving and any(job.checkpoints.root.glob(".step-*.partial"))
        in_training += any(frame.endswith(IN_A_STEP) for frame in stack)
        in_background += "parts._write" in stack
        assert max(steps, default=0) >= newest
        newest = max(steps, default=0)
        for step in steps:
            job.checkpoints.load(step)
        yield
    assert drafts_left >= 2 and in_training >= 2
    assert in_background or isinstance(job, SAC)
    job.finish(*flags)


@pytest.mark.parametrize(
    ("seed", "kills", "ranks", "settings"),
    [
        (0, 11, 1, {"loss": {"beta": 0.1}, "optim": {"lr_scheduler_type": "cosine"}}),
        (1, 8, 1, {"lora": {"rank": 2}, "curriculum": {"sampler": "learnability", "num_batch": 3}}),
        (2, 9, 2, {}),
        (5, 7, 2, {"strategy": "zero3"}),
        (6, 7, 2, {"strategy": "fsdp"}),
    ],
    ids=["all weights", "an adapter and a curriculum", "two ranks", "zero3", "fsdp"],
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
