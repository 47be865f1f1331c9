"""What a release stored opens, whole. Each archive is named after the commit that wrote it."""

import json
import shutil
import tarfile
from pathlib import Path

import onnxruntime
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from grpo.buffer import GroupAwareReplayBuffer
from grpo.cli import main
from grpo.control import OffPolicyRunner
from grpo.curriculum import TaskManager
from grpo.runtime.checkpoint import Checkpoints, read_checkpoint
from tests import tiny
from tests.control.envs import Clock, assert_same_state
from tests.promises.store import NETWORKS, STORED, WALK, without_ray
from tests.ranks.launching import launcher, run
from tests.runs import metrics, read_lines, rollouts


def names_in(archive):
    with tarfile.open(archive) as file:
        return file.getnames()


ARCHIVES = {archive: names_in(archive) for archive in sorted(STORED.glob("*.tar.xz"))}


def stored(*samples):
    """Runs a test on each archive's copy of these."""
    found = [(archive, sample) for sample in samples for archive in ARCHIVES if f"./{sample}" in ARCHIVES[archive]]
    assert {sample for _, sample in found} == set(samples)
    ids = [f"{archive.name.partition('.')[0]}-{sample}" for archive, sample in found]
    return pytest.mark.parametrize("folder", found, ids=ids, indirect=True)


@pytest.fixture
def folder(request, tmp_path, monkeypatch):
    archive, sample = request.param
    shutil.unpack_archive(archive, tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    yield Path(sample)
    torch.set_num_threads(threads)


def again(command, folder, *flags):
    assert main([command, "--config", f"{folder}/config.yaml", "--resume", "true", *flags]) == 0


def final_model(run):
    is_adapter = (run / "final/adapter_config.json").exists()
    return (AutoPeftModelForCausalLM if is_adapter else AutoModelForCausalLM).from_pretrained(run / "final")


@stored("full", "lora", "curriculum")
def test_a_grpo_run_goes_on_with_its_weights_its_moments_and_its_place_in_the_data(folder):
    model = final_model(folder)
    logged = metrics(folder)
    responses = rollouts(folder)
    again("train", folder, "--max_steps", "3")
    assert metrics(folder)[:-1] == logged and rollouts(folder)[:16] == responses
    assert (metrics(folder)[-1]["step"], metrics(folder)[-1]["groups/trained"]) == (3, 6)
    assert metrics(folder)[-1]["kl"] > 1e-6  # the reference is still the model that the run began with
    for one in rollouts(folder)[16:]:
        expected = tiny.plain_logprobs(model, one["prompt_ids"], one["completion_ids"])
        assert one["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
    if folder.name == "curriculum":
        assert [row["step"] for row in read_lines(folder / "curriculum.jsonl")] == [1, 1, 2, 2, 3, 3]
    else:
        assert sorted(one["prompt_id"] for one in rollouts(folder)[::4]) == list(range(6))

    before, after = (Checkpoints(folder / "checkpoints").load(step)["learner"]["optimizer"] for step in (2, 3))
    assert before.keys() == after.keys() != set()
    for name, old in before.items():  # one gradient must explain both of Adam's new moments
        gradient = (after[name]["exp_avg"] - 0.9 * old["exp_avg"]) / 0.1
        expected = 0.999 * old["exp_avg_sq"] + 0.001 * gradient**2
        torch.testing.assert_close(after[name]["exp_avg_sq"], expected, rtol=1e-3, atol=1e-12)
        assert after[name]["step"] == 3


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two ranks need two GPUs, or none")
@stored("full")
def test_sharded_ranks_read_their_spans_of_a_checkpoint_that_holds_whole_tensors(folder):
    script = """
from grpo import GRPOConfig, Learner
learner = Learner("model", GRPOConfig(precision="fp32"), max_length=64)
learner.load("full/checkpoints/step-2")
learner.save("again")
"""
    Path("script.py").write_text(script)
    run([*launcher("fsdp"), "script.py"], Path.cwd())
    assert len(list(Path("again").glob("part-*"))) == 2
    old, new = (read_checkpoint(Path(name))["learner"] for name in ("full/checkpoints/step-2", "again"))
    for key in ("weights", "optimizer"):
        torch.testing.assert_close(new[key], old[key], rtol=0, atol=0)


@stored("full", "lora")
def test_a_grpo_checkpoint_exports_as_the_model_that_was_trained(folder):
    expected = final_model(folder)
    ids = torch.arange(9)[None]
    shutil.rmtree(folder / "final")
    assert main(["export", "--model", str(folder), "--output_dir", "out", "--precision", "fp32"]) == 0
    found, untrained = (AutoModelForCausalLM.from_pretrained(name)(ids).logits for name in ("out", "model"))
    torch.testing.assert_close(found, expected(ids).logits, atol=1e-4, rtol=0)
    assert (found - untrained).abs().max() > 0.01


@pytest.mark.slow
@stored("full")
def test_a_grpo_runs_settings_and_responses_can_be_evaluated(folder):
    flags = ["--scoring.workers", "0", "--output_dir"]
    assert main(["eval", "--config", f"{folder}/config.yaml", *flags, "policy"]) == 0
    assert json.loads(Path("policy/results.json").read_text())["responses"] == 6 * 4
    rewards = ["--rewards", "reward.py:low_ids", "--trusted", "reward.py:low_ids"]
    assert main(["eval-reward", "--rollouts", str(folder), *rewards, *flags, "ranked"]) == 0
    scores = [score for row in read_lines(Path("ranked/scores.jsonl")) for score in row["scores"]]
    assert scores == pytest.approx([one["reward"] for one in rollouts(folder)])


@stored("eval", "eval-reward")
def test_an_evaluation_keeps_its_rows_and_gives_its_results_again(folder):
    log = next(folder.glob("*.jsonl"))
    rows = log.read_bytes()
    results = json.loads((folder / "results.json").read_text())
    (folder / "results.json").unlink()
    again(folder.name, folder, "--scoring.workers", "0")
    assert log.read_bytes() == rows
    assert_holds(json.loads((folder / "results.json").read_text()), results)

    kept = rows[: rows.rindex(b"\n", 0, -1) + 1]
    log.write_bytes(kept)
    again(folder.name, folder, "--scoring.workers", "0")
    assert log.read_bytes().count(b"\n") == rows.count(b"\n") and log.read_bytes().startswith(kept[:200])


def assert_holds(found, expected):
    """A later version may add figures."""
    if isinstance(expected, dict):
        for key in expected.keys() - {"format_version", "engine"}:
            assert_holds(found[key], expected[key])
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_holds(*pair)
    else:
        assert found == pytest.approx(expected)


def onnx_actions(path, obs):
    return torch.tensor(onnxruntime.InferenceSession(path).run(None, {"obs": obs.numpy()})[0])


@pytest.mark.slow
@stored("sac")
def test_a_sac_run_exports_its_policy_again_and_goes_on_with_its_buffer(folder):
    obs = torch.linspace(-1, 1, 12).view(4, 3)
    logged = metrics(folder)
    expected = onnx_actions(folder / "final/policy.onnx", obs)
    shutil.rmtree(folder / "final")
    again("sac", folder)
    torch.testing.assert_close(onnx_actions(folder / "final/policy.onnx", obs), expected)
    again("sac", folder, "--total_steps", "14")
    assert metrics(folder)[:-1] == logged
    before, after = (Checkpoints(folder / "checkpoints").load(step)["loop"] for step in (10, 14))
    assert after["algorithm"]["replay"]["rows"][:-4].equal(before["algorithm"]["replay"]["rows"])
    assert after["algorithm"]["optimizers"]["critics"]["0"]["step"] == 14 - 1  # learning starts at the second
    assert len(read_lines(folder / "curriculum.jsonl")) == 14 // 2


@stored("runner")
def test_the_runners_file_gives_its_policy_and_goes_on(folder):
    runner = OffPolicyRunner(Clock(), {"algorithm": NETWORKS, "logger": None, "log_interval": 1}, folder)
    runner.load(folder / "model_3.pt")
    saved = torch.load(folder / "model_3.pt")["algorithm"]
    obs = torch.tensor([[0.0], [1], [2]])
    for part in ("networks", "optimizers", "replay"):
        assert_same_state(runner.alg.state_dict()[part], saved[part])
    torch.testing.assert_close(runner.get_inference_policy()(obs), onnx_actions(folder / "policy.onnx", obs))
    runner.learn(1)
    assert [row["iteration"] for row in metrics(folder)] == [1, 2, 3, 4]


@stored("task_manager")
def test_a_task_manager_proposes_what_the_original_would(folder):
    tasks = TaskManager(WALK, restore=True, state_path=folder / "state.json").get_tasks("walk", 4)
    assert tasks == [pytest.approx(task) for task in json.loads((folder / "next.json").read_text())]


@stored("buffers")
def test_the_buffers_give_back_what_they_held(folder):
    states = Checkpoints(folder).load(1)
    buffers = {"aware": GroupAwareReplayBuffer(2), "groups": without_ray(2), "transitions": without_ray(3)}
    for name, buffer in buffers.items():
        buffer.load_state_dict(states[name])
    detached, plain = buffers["groups"].sample()
    for group in (buffers["aware"].sample_ready(), detached):
        assert (group.prompt_id, group.rewards, group.advantages) == ("whole", [0, 1], pytest.approx([-1, 1]))
        response = group.responses[1]
        assert [one.tolist() for one in (response.ids, response.logprobs)] == [[3, 4], [-0.25, -2]]
    assert buffers["aware"].counts()["held"] == 1
    assert plain["plain"].tolist() == [0, 1]
    assert buffers["transitions"].sample()["obs", "policy"].tolist() == [0, 1, 2]
