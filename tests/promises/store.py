"""Stores a tiny sample of each format, as the grpo on the path writes it. An archive is never made again.

python -m tests.promises.store NAME [SAMPLE ...]
"""

import asyncio
import contextlib
import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import torch
import yaml

import grpo.buffer
from grpo.cli import main
from grpo.runtime.checkpoint import Checkpoints
from tests import tiny

STORED = Path(__file__).with_name("stored")
REWARD = """
def low_ids(completion_ids, **_):
    return [-sum(ids) / len(ids) / 260 for ids in completion_ids]

def short(completions, **_):
    return [-len(text) for text in completions]
"""
ROWS = [{"prompt": f"Q{number}", "level": number} for number in range(6)]
PAIRS = [{"prompt": "?", "chosen": "a" * size, "rejected": "bbb"} for size in (1, 2, 4, 2)]
COMMON = {"model": "model", "data": {"path": "rows.json"}, "rewards": ["reward.py:low_ids"], "precision": "fp32"}
SAMPLING = {"group_size": 4, "max_completion_length": 4}
NETWORKS = {"actor_hidden_dims": [4], "critic_hidden_dims": [4], "batch_size": 4, "learning_starts": 2}
WALK = {"walk": {"parameters": {"x": {"min_value": 0, "max_value": 1}}, "sampler": "learnability", "num_batch": 2}}


def command(name, folder, **settings):
    Path("c.yaml").write_text(yaml.safe_dump(settings))
    assert main([name, "--config", "c.yaml", "--output_dir", folder]) == 0
    Path("c.yaml").unlink()


def train(folder, **settings):
    own = {"max_steps": 2, "save_steps": 0, "cpu_threads": 1, "scoring": {"workers": 0}, "loss": {"beta": 0.1}}
    own |= {"rollout": SAMPLING | {"prompts_per_step": 2}, "optim": {"learning_rate": 0.01}}
    command("train", folder, **COMMON, **own, **settings)


def sac():
    curriculum = {"sampler": "learnability", "num_batch": 2, "parameters": {"m": {"min_value": 1, "max_value": 2}}}
    task = {"env": "Pendulum-v1", "env_kwargs": {"max_episode_steps": 2}, "curriculum": curriculum}
    command("sac", "sac", **task, algorithm=NETWORKS, total_steps=10, logging_steps=5, eval_episodes=1)


def runner():
    from grpo.control import OffPolicyRunner
    from tests.control.envs import Clock

    trained = OffPolicyRunner(Clock(), {"algorithm": NETWORKS, "logger": None, "log_interval": 1}, "runner")
    trained.learn(3)
    trained.export_policy_to_onnx("runner")


def task_manager():
    from grpo.curriculum import TaskManager

    manager = TaskManager(WALK, state_path="task_manager/state.json")
    manager.update("walk", [(task, task["x"]) for task in manager.get_tasks("walk", 5)])
    unsaved = TaskManager(WALK)
    unsaved.load_state_dict(manager.state_dict())
    Path("task_manager/next.json").write_text(json.dumps(unsaved.get_tasks("walk", 4)))


def filled_buffer():
    buffer = grpo.buffer.GroupAwareReplayBuffer(2)
    response = SimpleNamespace(**vars(tiny.make_sequence([1, 2], [3, 4], [1, 0], [-0.25, -2])))
    for prompt, reward in (("whole", 0), ("half", 3), ("whole", 1)):
        buffer.add_response(prompt, response, response.logprobs, reward, response.versions)
    return buffer


def without_ray(size):
    """A detached buffer whose queue is in this process. Ray has no part in the format."""
    from grpo.buffer.queue import BatchQueue

    buffer = object.__new__(grpo.buffer.DetachedReplayBuffer)
    queue = BatchQueue(size, 0)
    buffer._ask = lambda method, *arguments: asyncio.run(getattr(queue, method)(*arguments))
    return buffer


def buffers():
    from tensordict import TensorDict

    groups = without_ray(2)
    transitions = without_ray(2)
    groups.append([filled_buffer().sample_ready(), {"plain": np.arange(2)}])
    transitions.append(TensorDict({"obs": {"policy": torch.arange(3.0)}}, [3]))
    states = {"aware": filled_buffer(), "groups": groups, "transitions": transitions}
    Checkpoints(Path("buffers")).save(1, {name: buffer.state_dict() for name, buffer in states.items()})


SAMPLES = {
    "full": lambda: train("full"),
    "lora": lambda: train("lora", lora={"rank": 2}),
    "curriculum": lambda: train("curriculum", lora={"rank": 2}, curriculum={"sampler": "learnability", "num_batch": 2}),
    "eval": lambda: command("eval", "eval", **COMMON, rollout=SAMPLING),
    "eval-reward": lambda: command("eval-reward", "eval-reward", rewards=["reward.py:short"], data={"path": "p.json"}),
    **{sample.__name__: sample for sample in (sac, runner, task_manager, buffers)},
}


def drop_stack_traces(path):
    """Torch's exporter notes one on each node, with this machine's paths."""
    model = onnx.load(path)
    for node in model.graph.node:
        node.ClearField("metadata_props")
    onnx.save(model, path)


def store(name, samples):
    archive = STORED.resolve() / f"{name}.tar.xz"
    assert not archive.exists(), f"{archive} is a promise, and stays as it is"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        tiny.make_model(tie_word_embeddings=True, head_dim=4, **shape).save_pretrained("model")
        tiny.make_tokenizer().save_pretrained("model")
        for path in Path("model").iterdir():  # an evaluation knows them by time, of which tar keeps whole seconds
            os.utime(path, (0, 0))
        for path, text in {"reward.py": REWARD, "rows.json": json.dumps(ROWS), "p.json": json.dumps(PAIRS)}.items():
            Path(path).write_text(text)
        for sample in samples or SAMPLES:
            SAMPLES[sample]()
        for path in Path().rglob("*.onnx"):
            drop_stack_traces(path)
        with tarfile.open(archive, "w:xz") as file:
            file.add(".", filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False))


if __name__ == "__main__":
    store(sys.argv[1], sys.argv[2:])
