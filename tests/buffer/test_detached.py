"""Against a real Ray, which the first buffer starts on loopback."""

import multiprocessing
import pickle
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import asdict

import numpy as np
import psutil
import pytest
import ray
import torch
from tensordict import TensorDict

from grpo.buffer import DetachedReplayBuffer, GroupAwareReplayBuffer
from grpo.records import Group
from grpo.runtime.checkpoint import Checkpoints
from tests.runs import wait_for
from tests.tiny import make_trajectory


@pytest.fixture(scope="module")
def idle_buffers():
    """By their arguments. Tests share them, since each takes seconds to start."""
    idle = defaultdict(list)
    yield idle
    for buffers in idle.values():
        for buffer in buffers:
            buffer.close()
    ray.shutdown()


@pytest.fixture
def make(idle_buffers):
    taken = []

    def take(size, limit=0):
        idle = idle_buffers[size, limit]
        taken.append(idle.pop() if idle else DetachedReplayBuffer(size, limit))
        return taken[-1]

    yield take
    for buffer in taken:
        with suppress(RuntimeError):  # the test closed it
            buffer.clear()
            idle_buffers[buffer.sample_batch_size, buffer.limit].append(buffer)


@pytest.fixture
def threads(make):
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False)


def groups(count):
    buffer = GroupAwareReplayBuffer(3)
    for number in range(3 * count):
        response = make_trajectory([1, 2], [number] * (1 + number % 3))
        buffer.add_response(number // 3, response, -1.0, number % 3, 0)
    return buffer.sample_batch(count)


def transitions(start, stop):
    steps = torch.arange(start, stop)
    return TensorDict({"reward": steps.float(), "next": {"obs": steps[:, None].repeat(1, 3)}}, [stop - start])


def produce(buffer, name):
    for number in range(10):
        buffer.append([(name, number)])


def test_groups_come_out_whole_in_batches_oldest_first(make):
    buffer, given = make(2), groups(5)
    buffer.append(given[:3])
    assert buffer.get_length() == 1
    buffer.extend(iter(given[3:]))
    assert buffer.get_length() == 2
    batches = [buffer.sample(), buffer.sample(worker_rank=1)]
    assert [[group.group_id for group in batch] for batch in batches] == [[0, 1], [2, 3]]
    assert [one.completion_ids.tolist() for one in batches[1][0].responses] == [[6], [7, 7], [8, 8, 8]]
    assert batches[1][0].advantages == pytest.approx([-(1.5**0.5), 0, 1.5**0.5])
    assert buffer.get_length() == 0
    with pytest.raises(TimeoutError, match="No batch of 2"):
        buffer.sample(timeout=0.1)


def test_transitions_are_cut_and_joined_into_batches(make):
    buffer = make(4)
    buffer.append(first := transitions(0, 3))
    first["reward"].zero_()  # as a producer reuses its tensors
    buffer.append(transitions(3, 9))
    buffer.extend(list(transitions(9, 13)))
    assert buffer.get_length() == 3
    for start in (0, 4, 8):
        batch = buffer.sample()
        assert batch.batch_size == (4,)
        assert (batch == transitions(start, start + 4)).all()


def test_tensors_go_to_the_device_asked_for(make):
    buffer = make(1)
    buffer.append([{"deep": [torch.ones(2, requires_grad=True) * 2]}])
    assert buffer.sample(to_device="meta")[0]["deep"][0].is_meta
    buffer.append([transitions(0, 2).to("cpu")])
    assert buffer.sample(to_device="meta")[0].device.type == "meta"
    buffer.append(transitions(0, 1))
    with pytest.raises(RuntimeError, match="gpu"):
        buffer.sample(to_device="gpu")
    assert buffer.sample(to_device="meta", timeout=1)["next", "obs"].is_meta


def test_a_group_can_be_of_a_class_that_cannot_be_imported(make):
    class Own(list):
        pass

    buffer = make(1)
    buffer.append([Own([1])])
    assert [(type(group), group) for group in buffer.sample()] == [(Own, [1])]


def test_a_forked_producer_is_told_to_spawn_and_does_not_hang(make, capfd):
    process = multiprocessing.get_context("fork").Process(target=produce, args=(make(1), "fork"), daemon=True)
    process.start()
    process.join(30)
    assert process.exitcode == 1
    assert "get_context('spawn')" in capfd.readouterr().err


def test_a_full_buffer_makes_producers_wait_in_turn(make, threads):
    buffer = make(2, 1)
    producer = threads.submit(buffer.append, list(range(7)))
    wait_for(buffer.get_length)
    later = threads.submit(buffer.append, [7])
    time.sleep(0.3)
    assert (buffer.get_length(), producer.done(), later.done()) == (1, False, False)
    assert [buffer.sample() for _ in range(4)] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert producer.result(10) is later.result(10) is None


@pytest.mark.parametrize("limit", [0, -1])
def test_no_limit(make, limit):
    buffer = make(1, limit)
    buffer.append(list(range(500)), timeout=0)
    assert buffer.get_length() == 500


def test_an_append_that_times_out_takes_back_what_was_not_sampled(make, threads):
    buffer = make(2, 1)
    buffer.append([0])
    with pytest.raises(TimeoutError, match="nothing was added"):
        buffer.append([1, 2, 3, 4], timeout=0.1)
    assert buffer.get_length() == 0
    consumer = threads.submit(buffer.sample)
    with pytest.raises(TimeoutError, match="the first 1 of the 9 items"):
        buffer.append(list(range(1, 10)), timeout=2)
    assert consumer.result() == [0, 1]
    buffer.append([2, 3])
    assert buffer.sample() == [2, 3]


@pytest.mark.parametrize("size", [1, 4])
def test_clear_lets_waiting_producers_and_consumers_go_on(make, threads, size):
    buffer = make(size, 1)
    buffer.append(["old"] * size)
    producer = threads.submit(buffer.append, ["new"] * size)
    time.sleep(0.3)
    buffer.clear()
    producer.result(10)
    assert (buffer.sample(timeout=1), buffer.get_length()) == (["new"] * size, 0)
    consumer = threads.submit(buffer.sample)
    buffer.clear()
    buffer.append(["last"] * size)
    assert consumer.result(10) == ["last"] * size


def test_an_append_that_times_out_leaves_a_state_loaded_meanwhile_whole(make, threads):
    buffer, saved = make(2, 1), make(2)
    saved.append(list("abcd"))
    state = saved.state_dict()
    producer = threads.submit(buffer.append, [0, 1, 2, 3], timeout=3)
    wait_for(buffer.get_length)
    buffer.load_state_dict(state)
    with pytest.raises(TimeoutError, match="the first 2 of the 4"):
        producer.result(10)
    assert [buffer.sample(timeout=1) for _ in range(2)] == [["a", "b"], ["c", "d"]]


def test_clear_drops_part_of_a_batch_too(make):
    buffer = make(2)
    buffer.append([0, 1, 2])
    buffer.clear()
    buffer.append(transitions(3, 5))
    assert buffer.sample()["reward"].tolist() == [3, 4]


def test_close_ends_every_wait(make, threads):
    full, empty = make(1, 1), make(1)
    full.append([0])
    copy = pickle.loads(pickle.dumps(empty))
    waits = [threads.submit(full.append, [1]), threads.submit(copy.sample)]
    time.sleep(0.5)
    for buffer in (full, empty, empty):
        buffer.close()
    for call in (*(lambda wait=wait: wait.result(20) for wait in waits), empty.get_length, copy.get_length):
        with pytest.raises(RuntimeError, match="closed"):
            call()


def test_producers_in_other_processes_lose_and_reorder_nothing(make):
    buffer = make(4, 2)
    process = multiprocessing.get_context("spawn").Process(target=produce, args=(buffer, "process"), daemon=True)
    process.start()
    task = ray.remote(lambda buffer: [buffer.append([("task", number)]) for number in range(10)]).remote(buffer)
    items = [item for _ in range(5) for item in buffer.sample(timeout=120)]
    process.join(60)
    ray.get(task)
    assert process.exitcode == 0
    for name in ("process", "task"):
        assert [number for who, number in items if who == name] == list(range(10))


@pytest.mark.parametrize("kind", ["groups", "transitions"])
def test_its_state_goes_through_a_checkpoint(make, tmp_path, kind):
    buffer, restored, given = make(2), make(2, 1), groups(6) if kind == "groups" else transitions(0, 6)
    buffer.append(given[:5])
    Checkpoints(tmp_path).save(1, buffer.state_dict())
    restored.append(["replaced"])
    restored.load_state_dict(Checkpoints(tmp_path).load(1))
    assert buffer.get_length() == restored.get_length() == 2
    batches = [restored.sample(), restored.sample()]
    restored.append(given[5:])
    batches.append(restored.sample())
    if kind == "transitions":
        assert (torch.cat(batches) == given).all()
    else:
        ids = [one.completion_ids for batch in batches for group in batch for one in group.responses]
        assert np.concatenate(ids).tolist() == [number for number in range(18) for _ in range(1 + number % 3)]


def test_a_group_of_trajectories_goes_through_a_checkpoint(make, tmp_path):
    buffer = make(1)
    group = Group(4, "p", 2, (make_trajectory([1], [2, 3], reward=0.5),))
    buffer.append([group])
    Checkpoints(tmp_path).save(1, buffer.state_dict())
    buffer.load_state_dict(Checkpoints(tmp_path).load(1))
    np.testing.assert_equal(asdict(buffer.sample()[0]), asdict(group))


def test_mistakes_are_named_and_add_nothing(make):
    with pytest.raises(ValueError, match="at least 1"):
        DetachedReplayBuffer(0)
    with closing(make(2)) as buffer:
        buffer.append(transitions(0, 1))
        buffer.extend([])
        with pytest.raises(ValueError, match=r"holds transitions.*given groups"):
            buffer.append([1])
        with pytest.raises(ValueError, match=r"given transitions of \(reward"):
            buffer.append(transitions(1, 2).select("reward"))
        with pytest.raises(ValueError, match="no batch dimension"):
            buffer.append(transitions(1, 2)[0])
        with pytest.raises(TypeError, match="not a GroupBufferEntry"):
            buffer.append(groups(1)[0])
        assert buffer.get_length() == 0


def test_our_own_ray_stays_on_loopback(make):
    make(1).get_length()
    ends = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # the actor of a buffer that was just closed
            if "ray" in " ".join(process.cmdline()):
                ends += [end for link in process.net_connections() for end in (link.laddr, link.raddr) if end]
    assert ends
    assert {end.ip.removeprefix("::ffff:") for end in ends} <= {"127.0.0.1", "::1"}
