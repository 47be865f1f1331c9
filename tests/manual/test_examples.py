"""Runs what the manual tells people to type. Tiny models and a few rows stand in for the Hub's."""

import re
import shutil
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import ray
import yaml

from grpo import GRPOConfig
from grpo.cli import main
from tests.control.envs import Reach
from tests.evaluation.commands import write_rows
from tests.manual.pages import PAGES, blocks, commands, grpo_arguments
from tests.ranks.launching import REWARD, run
from tests.runs import ROOT, ROWS, metrics
from tests.tiny import save_classifier

# These need a GPU, a cluster, somebody's server, a model that sees, a script's rows or right answers,
# so they are only parsed.
ELSEWHERE = re.compile("gsm8k_gpu|HEAD:6379|circles|reasoning_gym|verifiers|--data.path runs/")
SHRUNK = {
    "train": "--max_steps 2 --precision fp32 --rollout.prompts_per_step 2 --data.eval_size 2",
    "sft": "--max_steps 2 --precision fp32",
    "train-reward": "--max_steps 2 --precision fp32",
    "sac": "--total_steps 64 --eval_episodes 2 --algorithm.learning_starts 8 --algorithm.batch_size 8",
    "eval": "--rollout.max_completion_length 4",
    "eval-reward": "",
}
FEW_SHORT_ROWS = (
    "--data.path train.jsonl --data.subset null --data.prompt_column prompt --data.eval_split null "
    "--rollout.max_completion_length 4"
)
# The game needs its seeds and room for its turns, and the curriculum its column of digits.
NEED_THEIR_OWN_ROWS = {"recipes/doors.yaml", "recipes/curriculum.yaml"}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's folder, with the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    assert main(["recipes"]) == 0
    for name in ("train", "test", "prompts"):
        write_rows(tmp_path / f"{name}.jsonl", ROWS)
    write_rows(tmp_path / "pairs.jsonl", [{**row, "chosen": "Yes, it is.", "rejected": "No."} for row in ROWS])
    turns = [
        [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["answer"]}] for row in ROWS
    ]
    write_rows(tmp_path / "conversations.jsonl", [{"messages": messages} for messages in turns])
    (tmp_path / "my_rewards.py").write_text(REWARD.replace("low_ids", "score"))
    shutil.copy("recipes/quickstart.yaml", "mine.yaml")
    return tmp_path


def read_config(words):
    name, *flags = grpo_arguments(words)
    return import_module(f"grpo.cli.{name.replace('-', '_')}").read_config(flags)


def test_every_command_and_config_is_valid(project):
    configured = [words for words in commands() if grpo_arguments(words)[0] in SHRUNK]
    assert len(configured) > 15
    Path("runs/quickstart").mkdir(parents=True)
    shutil.copy("recipes/quickstart.yaml", "runs/quickstart/config.yaml")
    for words in configured:
        read_config(words)
        assert all(Path(word).exists() for word in words if word.startswith(("launch/", "recipes/")))
    for _, text in blocks("yaml"):
        GRPOConfig(**yaml.safe_load(text))


def test_every_link_benchmark_and_make_target_exists():
    makefile = (ROOT / "Makefile").read_text()
    for page in PAGES:
        text = page.read_text()
        assert all(f"\n{target}:" in makefile for target in re.findall(r"(?:^|`)make ([\w-]+)", text, re.MULTILINE))
        assert all(find_spec(module) for module in re.findall(r"python -m ([\w.]+)", text))
        for file, anchor in re.findall(r"\]\(([\w/.]*)(?:#([\w-]+))?\)", text):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles], page.name


@pytest.mark.slow
def test_the_commands_run(project, tiny_model):
    save_classifier(project / "classifier")
    stand_ins = {"HuggingFaceTB/SmolLM2-135M-Instruct": tiny_model, "$LLMBAR": "pairs.jsonl"}
    stand_ins |= dict.fromkeys(["MY/REWARD-MODEL", "cross-encoder/ms-marco-MiniLM-L6-v2"], "./classifier")
    runnable = [words for words in commands() if not ELSEWHERE.search(" ".join(words))]
    runnable = [words for index, words in enumerate(runnable) if words not in runnable[:index]]
    # The others read what training wrote.
    for typed in sorted(
        runnable, key=lambda words: grpo_arguments(words)[0] not in ("train", "sft", "train-reward", "sac")
    ):
        name = grpo_arguments(typed)[0]
        words = [stand_ins.get(word, re.sub(r"step-\d+", "step-2", word)) for word in typed]
        if name == "train":
            # Naming the stand-in would turn a command that means the quickstart into one that starts from nothing.
            words += [] if {"--config", "--model"} & {*words} else ["--config", "recipes/quickstart.yaml"]
            words += [] if "runs/sft/final" in words else ["--model", tiny_model]
            if not NEED_THEIR_OWN_ROWS & {*words}:
                words += FEW_SHORT_ROWS.split()
        words += SHRUNK.get("eval" if "--policy" in words else name, "").split()
        if "--dry_run" in words:
            words += ["--output_dir", "runs/dry"]  # its config names a folder that another command has trained in
        output = Path(read_config(words).output_dir) if name in SHRUNK else None
        if output:
            shutil.rmtree(output, ignore_errors=True)
        printed = run([Path(sys.executable).with_name(words[0]), *words[1:]], project)
        if "--dry_run" in words:
            assert "Estimates" in printed
        elif output:
            assert (output / "final").exists() or (output / "results.json").exists(), typed
    for written in ("merged/model.safetensors", "adapter/adapter_config.json", "both.html"):
        assert (project / written).exists()


@pytest.mark.slow
def test_the_python_runs(project, tiny_model, request):
    request.addfinalizer(ray.shutdown)  # a detached buffer leaves its connection open
    assert main(["sac", "--env", "Pendulum-v1", "--output_dir", "runs/pendulum", *SHRUNK["sac"].split()]) == 0
    env = Reach()
    env.obs["privileged"] = env.obs["wind"]
    stand_ins = {"HuggingFaceTB/SmolLM2-135M-Instruct": tiny_model, '"cuda"': '"cpu"', "10_000": "3", "1_500": "3"}
    for page, text in blocks("python"):
        for name, stand_in in stand_ins.items():
            text = text.replace(name, stand_in)
        exec(compile(text, page, "exec"), {"obs": np.zeros((1, 3), np.float32), "env": env})
    assert metrics(project / "runs/brief")[-1]["step"] == 3
    assert list(project.glob("logs/walk/exported/*.onnx"))
