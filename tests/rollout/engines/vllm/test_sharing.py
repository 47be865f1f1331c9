"""Whole runs in which the learner and a server take turns on a GPU, or in which the server does not start."""

import asyncio
import json
import signal
import sys
from contextlib import aclosing, nullcontext
from dataclasses import replace
from itertools import groupby

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, TrainerCallback

from grpo import GRPOConfig, Learner
from grpo.cli import main
from grpo.models.hardware import Card
from grpo.models.occupancy import Occupancy
from grpo.models.sizes import read_sizes
from grpo.rollout.config import VllmConfig
from grpo.rollout.engines.vllm.client import Client
from grpo.rollout.engines.vllm.memory import Serving, plan_shared_gpu
from grpo.runtime.errors import RunError
from grpo.trainer.dry_run import DryRun
from tests import tiny
from tests.rollout.engines.vllm.stand_in import ROLLOUT, SHARING, Copying, standing_in, vllm_planned
from tests.runs import DEVICE, ROWS, assert_same_run, low_ids, make_trainer, metrics, train
from tests.servers import TEMPERATURE, need_gpus

on_the_device = pytest.mark.parametrize("device", [DEVICE])
TURN = ["wake weights", "deliver", "wake cache", "probe"]


class Watch(TrainerCallback):
    """Notes each event, with whether the learner's layers and masters are on their device."""

    def __init__(self):
        self.events = []
        self.at = {}  # what to do at an event

    def follow(self, learner, masters=True):
        layer = learner.sharding.policy.text_model.layers[1].mlp.up_proj.weight
        master = learner.sharding.optimizer.param_groups[0]["params"][0]  # in fp32, the embeddings themselves
        self._storages = [one.untyped_storage() for one in ([layer, master] if masters else [layer])]

    @property
    def is_home(self):
        (answer,) = {storage.nbytes() > 0 for storage in self._storages}
        return answer

    def note(self, event):
        self.events.append((event, self.is_home))
        self.at.get(event, lambda: None)()

    def names(self):
        return [name for (name, _), _ in groupby(self.events)]

    def on_step_begin(self, *_, **__):
        self.note("callback")

    on_step_end = on_evaluate = on_log = on_save = on_train_end = on_step_begin


def watched_trainer(model, folder, fields=SHARING, rewards=low_ids, **settings):
    watch = Watch()
    arguments = {"callbacks": [watch], "eval_dataset": ROWS[:1]}
    with vllm_planned(**fields):
        trainer = make_trainer(
            model, folder, rewards, arguments=arguments, precision="bf16", rollout=ROLLOUT, **settings
        )
    watch.follow(trainer._learner)
    return trainer, watch


def run(trainer, watch):
    with standing_in(trainer.model, watch.note):
        trainer.train()


@pytest.fixture(scope="module")
def unmoved(movable_model, tmp_path_factory):
    """The folder of a run whose server has a GPU of its own."""
    folder = tmp_path_factory.mktemp("unmoved")
    trainer, watch = watched_trainer(movable_model, folder, {"shares_gpu": False, "memory": None})
    run(trainer, watch)
    assert all(is_home for _, is_home in watch.events)
    return folder


@on_the_device
def test_they_take_turns_and_the_run_is_the_same(movable_model, tmp_path, unmoved, device):
    trainer, watch = watched_trainer(movable_model, tmp_path)
    run(trainer, watch)
    generating = [*TURN, "generate", "sleep", "callback"]  # for each of two steps and two evaluations
    assert watch.names() == ["start", "sleep", *TURN, "sleep", *generating * 4, "end", "callback"]
    assert not [name for name, is_home in watch.events if is_home != (name in ("callback", "end"))]
    assert_same_run(tmp_path, unmoved)
    assert metrics(tmp_path)[-1]["time/offload"] > 0


@on_the_device
@pytest.mark.slow
@pytest.mark.parametrize("fault", [KeyboardInterrupt, RunError])
def test_a_run_that_stops_while_the_learner_is_away_is_saved_and_goes_on(
    movable_model, tmp_path, unmoved, device, fault
):
    trainer, watch = watched_trainer(movable_model, tmp_path)

    def stop():
        if trainer.state.global_step == 1:
            watch.at.clear()
            if fault is RunError:
                raise RunError("it broke")
            signal.raise_signal(signal.SIGTERM)

    watch.at["generate"] = stop
    with pytest.raises(fault):
        run(trainer, watch)
    assert watch.is_home and ("generate", True) not in watch.events
    assert [path.name for path in tmp_path.glob("checkpoints/step-*")] == ["step-1"]
    run(*watched_trainer(movable_model, tmp_path, resume=True))
    assert_same_run(tmp_path, unmoved)


@on_the_device
def test_a_learner_is_back_after_it_has_sampled(movable_model, device):
    watch = Watch()
    with vllm_planned(**SHARING), Learner(movable_model, GRPOConfig(precision="bf16", rollout=ROLLOUT)) as learner:
        watch.follow(learner)
        with standing_in(learner.model, watch.note):
            for _ in range(2):
                learner.sample(["Hello"], n=2)
                assert watch.is_home
        assert watch.names() == ["start", "sleep", *[*TURN, "generate", "sleep"] * 2]
        assert not [name for name, is_home in watch.events if is_home]


def test_the_plan_counts_the_reference_a_teacher_and_a_reward_model(movable_model, tmp_path, monkeypatch):
    demands = []
    monkeypatch.setattr("grpo.rollout.plan.plan_servers", lambda *arguments: demands.append(arguments[-1]))
    tiny.save_classifier(tmp_path / "judge")
    reward = {"classifier": {"model": str(tmp_path / "judge"), "tokens_per_batch": 10}}
    trainer = make_trainer(movable_model, tmp_path / "run", [reward], loss={"beta": 0.1, "teacher": movable_model})
    policy = 4 * trainer.model.num_parameters()
    learner = demands[0].learner()
    assert (learner.weights, learner.state) == (policy, 2 * policy + policy)
    judge = AutoModelForSequenceClassification.from_pretrained(tmp_path / "judge")
    assert learner.others == policy + 4 * (judge.num_parameters() + 10 * 16 * judge.config.hidden_size)  # and a batch


def test_a_dry_run_prints_the_plan(movable_model, tmp_path, capsys):
    trainer, watch = watched_trainer(movable_model, tmp_path, max_steps=1)
    sizes = read_sizes(trainer._plan.model, None, "bf16")
    card = Card(total=8 * 2**30, usable=7 * 2**30, host=2**35)
    memory = plan_shared_gpu(Serving(sizes, 8, 64), Occupancy(sizes, weights=2**30), card)
    engine = trainer._plan.engine
    trainer._plan = replace(trainer._plan, engine=replace(engine, vllm=replace(engine.vllm, memory=memory)))
    trainer.__class__ = DryRun
    with standing_in(trainer.model, watch.note):
        trainer.rehearse()
    assert "Training: 2.5 GiB (weights 1.0, sleeping server 1.5)." in capsys.readouterr().out


@pytest.fixture
def broken(tmp_path):
    """The settings of a vLLM that exits at once. Its plan would have had stale groups and truncated log-probs."""
    program = tmp_path / "broken"
    program.write_text(f"#!{sys.executable}\nraise ValueError('no kernel for this card')")
    program.chmod(0o755)
    return {"vllm": {"executable": str(program)}, "max_staleness": 2, "temperature": 0.7, "top_k": 20}


@pytest.mark.parametrize("fields", [{}, SHARING], ids=["own GPU", "shared"])
def test_auto_goes_on_with_the_local_engine_if_the_server_does_not_start(
    movable_model, tmp_path, broken, capsys, fields
):
    with vllm_planned(**fields):
        train(movable_model, tmp_path / "auto", rollout=broken, precision="bf16")
    shown = "".join(capsys.readouterr())
    assert "no kernel for this card" in shown and "Using the local engine, since vLLM did not start" in shown
    facts = json.loads((tmp_path / "auto/run.json").read_text())
    assert (facts["engine"], facts["delivery"], facts["max_staleness"]) == ("local", None, 0)
    train(movable_model, tmp_path / "local", rollout=broken | {"engine": "local"}, precision="bf16")
    assert_same_run(tmp_path / "auto", tmp_path / "local")


@pytest.mark.slow
@pytest.mark.parametrize("step", [0, 1])
def test_a_failed_probe_changes_the_engine_only_at_the_first_start(movable_model, tmp_path, monkeypatch, step):
    trainer, watch = watched_trainer(movable_model, tmp_path)
    deliver = Copying.deliver

    async def spoil(self, replicas, label):
        await deliver(self, replicas, label)
        if trainer.state.global_step == step:
            tiny.shake(replicas[0].model, 1)

    monkeypatch.setattr(Copying, "deliver", spoil)
    with pytest.raises(RunError, match="is not running version 1") if step else nullcontext():
        run(trainer, watch)
    assert watch.is_home
    assert json.loads((tmp_path / "run.json").read_text())["engine"] == ("vllm" if step else "local")


@pytest.mark.slow
def test_a_learner_and_an_evaluation_go_on_too(movable_model, tmp_path, broken, capsys):
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    flags = f"--model {movable_model} --data.path {tmp_path}/rows.json --rewards tests.runs:low_ids --scoring.workers 0"
    flags += f" --rollout.max_completion_length 4 --rollout.vllm.executable {broken['vllm']['executable']}"
    with vllm_planned(), Learner(movable_model, GRPOConfig(rollout=broken | {"max_completion_length": 4})) as learner:
        assert len(learner.sample(["Hello"], n=2)[0]) == 2
        assert main(["eval", *flags.split(), "--output_dir", str(tmp_path / "eval")]) == 0
    assert '"engine": "local"' in (tmp_path / "eval/results.json").read_text()


@pytest.mark.slow
def test_auto_goes_on_if_the_disk_has_no_room_for_the_servers_model(movable_model, tmp_path, broken, monkeypatch):
    def export(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("grpo.rollout.engines.vllm.opening.export_model", export)
    with vllm_planned():
        train(movable_model, tmp_path / "run", rollout=broken, max_steps=1)
    assert json.loads((tmp_path / "run/run.json").read_text())["engine"] == "local"


async def wake(url):
    async with aclosing(Client(VllmConfig(), url)) as client:
        await client.post("/wake_up")


@pytest.mark.slow
def test_a_real_server_gets_its_weights_from_a_learner_that_is_away(server, served_model, tmp_path):
    """A CPU's server takes the calls to sleep and wake, and frees nothing."""
    rollout = {"vllm": {"urls": [server]}, "temperature": TEMPERATURE, "max_staleness": 0}
    model = AutoModelForCausalLM.from_pretrained(served_model).double().float()  # no longer mapped from its file
    watch = Watch()

    def reward(completion_ids, **_):
        watch.note("reward")
        return low_ids(completion_ids)

    with vllm_planned(**SHARING):
        trainer = make_trainer(model, tmp_path, reward, arguments={"callbacks": [watch]}, rollout=rollout)
    watch.follow(trainer._learner, masters=False)
    trainer.train()
    asyncio.run(wake(server))  # other tests have it too
    assert set(watch.events) == {("reward", False), ("callback", True)}
    tolerance = 1e-4 if DEVICE == "cpu" else 0.02
    assert [row["sampling/logprob_gap"] < tolerance for row in metrics(tmp_path)] == [True, True]


@pytest.mark.parametrize("lora", [0, 8], ids=["all weights", "adapter"])
def test_a_real_server_on_the_gpu_takes_turns_with_a_learner_that_moves(served_model, tmp_path, lora):
    need_gpus(1)
    rollout = {"engine": "vllm", "vllm": {"gpus": [0]}}
    arguments = {"eval_dataset": ROWS[:2]}
    settings = {"precision": "bf16", "rollout": rollout, "lora": {"rank": lora}, "max_steps": 3}
    trainer = make_trainer(served_model, tmp_path, arguments=arguments, **settings)
    memory = trainer._plan.engine.vllm.memory
    object.__setattr__(memory, "move", "layers")  # so small a learner would stay
    held = []

    class Measuring(TrainerCallback):
        def on_step_end(self, *_, **__):
            held.append(memory.card.usable - torch.cuda.mem_get_info()[0] - torch.cuda.memory_reserved())

    trainer.add_callback(Measuring())
    trainer.train()
    assert max(held) < 2.5 * 2**30  # the plan's sleeping server, and its margin
    rows = metrics(tmp_path)[1:]
    assert all(row["sampling/logprob_gap"] < 0.25 and row["vllm/restarts"] == 0 for row in rows)
