import asyncio
import importlib.util
import os
import queue
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest
import yaml

from grpo.envs import EnvPool, RustEnvHandle
from tests.envs.toys import Toy
from tests.runs import is_alive, wait_for


@pytest.fixture
def made():
    return []


@pytest.fixture
def make_pool(made):
    def factory(scenario, seed):
        made.append(env := Toy(scenario, seed))
        return env

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield lambda size, **options: EnvPool(size, "first", env_factory=factory, **options)
    sys.setswitchinterval(interval)


def test_borrowing_and_returning(make_pool):
    pool = make_pool(2)
    assert (pool.size, pool.available, pool.scenario_path) == (2, 2, "first")
    first, second = pool.acquire(), pool.acquire()
    assert ([first.seed, second.seed], first.resets, pool.available) == ([0, 1], [], 0)
    with pytest.raises(queue.Empty):
        pool.acquire(timeout=0.01)
    pool.release(second)
    assert (pool.available, pool.acquire(timeout=0)) == (1, second)


@pytest.mark.parametrize(("seeds", "expected"), [(None, [0, 1]), (count(10), [12, 13]), ([5, 6, 7, 8], [7, 8])])
def test_a_new_scenario_reaches_every_later_acquire(make_pool, made, seeds, expected):
    pool = make_pool(2, seed_generator=seeds)
    held = pool.acquire()
    pool.update_scenario("second")
    assert ([env.closes for env in made], pool.available) == ([0, 1], 1)
    pool.release(held)
    assert [(env.scenario, env.seed) for env in (pool.acquire(), pool.acquire())] == [("second", n) for n in expected]
    assert [env.closes for env in made] == [1, 1, 0, 0]


def test_a_pool_grows_by_one_environment_or_by_a_place_for_one(make_pool, made):
    pool = make_pool(1, seed_generator=[0, 1, Toy.CANNOT_BE_MADE, 3])
    pool.grow()
    with pytest.raises(ZeroDivisionError):
        pool.grow()
    assert (pool.size, pool.available, len(made)) == (3, 3, 2)
    assert [pool.acquire().seed for _ in range(3)] == [0, 1, 3]


@pytest.mark.parametrize("size", [1, 4])
def test_leases_take_every_seed_in_turn(make_pool, size):
    pool, seeds = make_pool(size), []
    for scenario in ("second", "third"):
        for _ in range(6):
            with pool.lease() as lease:
                seeds.append(lease.seed)
        pool.update_scenario(scenario)
    assert seeds == [*range(6)] * 2


def test_under_many_threads_each_is_lent_to_one_and_closed_once_and_never_in_use(make_pool, made):
    pool, numbers = make_pool(4, seed_generator=(seed for seed in count())), count(1)
    pool.update_scenario("0")
    updating, seeds = threading.Lock(), []

    def borrow(thread):
        choices = random.Random(thread)
        while True:
            if choices.random() < 0.05:
                with updating:
                    pool.update_scenario(str(next(numbers)))
            at_least = int(pool.scenario_path)
            try:
                with pool.lease(timeout=choices.choice([0, 1e-4, 30])) as lease:
                    assert int(lease.env.scenario) >= at_least
                    assert sum(not env.closes for env in made[:]) <= 4
                    seeds.append(lease.seed)
                    lease.env.step(choices.choice([1e-4] * 9 + ["raise"]))
            except (queue.Empty, ZeroDivisionError):
                continue
            except RuntimeError as error:
                return str(error)

    with ThreadPoolExecutor(16) as threads:
        ends = [threads.submit(borrow, thread) for thread in range(16)]
        try:
            wait_for(lambda: len(seeds) > 1500 or any(end.done() for end in ends))
        finally:
            pool.shutdown()
    assert {end.result() for end in ends} == {"The pool is shut down."}
    assert {(env.closes, env.misused) for env in made} == {(1, False)}
    assert len(set(seeds)) == len(seeds) > 1500 and len(made) > 100


def test_of_many_threads_that_release_one_environment_one_succeeds(make_pool):
    pool = make_pool(2)
    with ThreadPoolExecutor(8) as threads:
        for _ in range(50):
            env = pool.acquire()
            errors = [end.exception() for end in [threads.submit(pool.release, env) for _ in range(8)]]
            assert (sum(isinstance(error, ValueError) for error in errors), pool.available) == (7, 2)


def test_shutdown_wakes_those_waiting_and_leaves_one_in_use_to_its_borrower(make_pool):
    pool = make_pool(1)
    held = pool.acquire()
    with ThreadPoolExecutor(8) as threads:
        waiting = [threads.submit(pool.acquire, None) for _ in range(8)]
        time.sleep(0.05)
        list(map(EnvPool.shutdown, [pool, pool]))
    assert ({type(end.exception()) for end in waiting}, held.closes) == ({RuntimeError}, 0)
    pool.release(held)
    assert (held.closes, pool.available) == (1, 0)


def test_failures_to_make_reset_or_close_cost_no_slot(make_pool, made, capsys):
    with pytest.raises(ZeroDivisionError):
        make_pool(3, seed_generator=[0, 1, Toy.CANNOT_BE_MADE])
    assert [env.closes for env in made] == [1, 1]
    pool = make_pool(1, seed_generator=[Toy.CANNOT_CLOSE, Toy.CANNOT_BE_MADE, 7])
    for _ in range(2):
        with pytest.raises(ZeroDivisionError), pool.lease(seed=Toy.CANNOT_RESET):
            pytest.fail("the block ran")
    with pool.lease(seed=3) as lease:
        assert (lease.env.seed, lease.observation) == (7, ("first", 3))
    assert "failed to close" in capsys.readouterr().out
    with pytest.raises(ValueError, match="run out of seeds"), pool.lease():
        pytest.fail("the block ran")
    assert pool.available == 1


def test_async_leases_wait_without_a_thread_each_and_survive_cancellation(make_pool, made):
    pool, threads = make_pool(3), []

    async def episode(seed, timeout=None):
        async with pool.lease(seed, timeout) as lease:
            threads.append(threading.active_count())
            await lease.step(0.002)
            return lease.observation

    async def play():
        before, choices = threading.active_count(), random.Random(0)
        assert await asyncio.gather(*map(episode, range(100))) == [("first", seed) for seed in range(100)]
        assert max(threads) < before + 20 and len(made) == 3
        hurried = [asyncio.wait_for(episode(1, choices.random() / 5), choices.random() / 5) for _ in range(400)]
        ends = await asyncio.gather(*hurried, return_exceptions=True)
        assert {type(end) for end in ends} >= {TimeoutError, queue.Empty}

    asyncio.run(play())
    wait_for(lambda: pool.available == 3, 10)
    pool.shutdown()
    assert {(env.closes, env.misused) for env in made} == {(1, False)}


def test_processes_run_side_by_side_and_a_crash_or_a_hang_costs_one_episode(tmp_path):
    with EnvPool(2, str(tmp_path), env_factory=lambda *made: Toy(*made), processes=True, call_timeout=3) as pool:

        def meet(_):
            with pool.lease() as lease:
                return lease.env.step("meet")

        with ThreadPoolExecutor(2) as threads:
            processes = set(threads.map(meet, range(2)))
        assert len(processes - {os.getpid()}) == 2
        for action, error, message in [
            ("raise", RuntimeError, "ZeroDivisionError"),
            ("crash", ChildProcessError, "status -9"),
            (600, TimeoutError, "3 s"),
        ]:
            env = pool.acquire()
            processes.add(env.step(0))
            with pytest.raises(error, match=message):
                env.step(action)
            pool.release(env)
        with pool.lease(5) as one, pool.lease(6) as other:
            assert (one.observation, other.observation) == ((str(tmp_path), 5), (str(tmp_path), 6))
            processes |= {one.env.step(0), other.env.step(0)}
    assert len(processes) == 4 and not any(map(is_alive, processes))


def test_mistakes():
    for message, arguments in {
        "at least 1": {"size": 0, "env_factory": Toy},
        "needs a scenario_path": {},
        "needs processes=True": {"env_factory": Toy, "call_timeout": 1},
        "cannot be sent": {"env_factory": lambda *_, lock=threading.Lock(): None, "processes": True},  # noqa: B008
    }.items():
        with pytest.raises(ValueError, match=message):
            EnvPool(**arguments)


def test_without_the_simulator_the_error_says_how_to_build_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "openra_train", None)
    with pytest.raises(ImportError, match="maturin develop"):
        EnvPool(1, "scenario.yaml")


def test_the_real_simulator(tmp_path):
    if not importlib.util.find_spec("openra_train") or not (base_map := os.environ.get("OPENRA_MAP")):
        pytest.skip("needs openra_train, and an .oramap file in OPENRA_MAP")
    import openra_train

    soldiers = [{"type": "e1", "owner": owner, "position": [x, 20]} for owner, x in (("agent", 12), ("enemy", 50))]
    sides = {"agent": {"faction": "allies"}, "enemy": {"faction": "soviet"}}
    scenario = str(tmp_path / "duel.yaml")
    settings = {"base_map": base_map, "spawn_mcvs": False, **sides, "actors": soldiers}
    Path(scenario).write_text(yaml.safe_dump(settings, sort_keys=False))  # its reader wants `type` first

    def play(env, first):
        unit, command = next(iter(first["unit_positions"])), openra_train.Command
        steps = [env.step([one]) for one in (command.move_units([unit], 20, 20), command.observe())]
        for obs in (first, *(step[0] for step in steps)):
            obs["explored_cells"].sort()  # it lists them from a hash set
        return [first, *steps]

    with EnvPool(1, scenario) as pool:
        for seed in (3, 3, 4):
            with pool.lease(seed) as lease:
                plain = openra_train.OpenRAEnv(scenario, seed)
                first, _, (last, *_) = episode = play(lease.env, lease.observation)
                assert episode == play(plain, plain.reset()) and last["unit_positions"] != first["unit_positions"]
                assert isinstance(lease.env, RustEnvHandle) and lease.env.seed == seed
                assert callable(lease.env.Command.attack_unit)
