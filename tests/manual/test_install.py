"""Installs the package as people do, away from the checkout."""

import json
import os
import sys
import venv

import pytest

from grpo.cli import main
from tests.ranks.launching import make_project, run
from tests.runs import ROOT, metrics

MISSING = {
    "sac --env Pendulum-v1": "control",
    "train --config c.yaml --output_dir other --report_to wandb": "wandb",
    "train --config c.yaml --output_dir other --report_to tensorboard": "tensorboard",
    "train --config c.yaml --output_dir other --rollout.ray.workers 1": "ray",
    "train --config c.yaml --output_dir other --rollout.engine vllm": "vllm",
    "train --config c.yaml --output_dir other --loading.quantization nf4 --lora.rank 2": "qlora",
    "train --config recipes/curriculum.yaml --model {model} --curriculum.sampler active": "curriculum",
}


def test_copying_the_recipes_keeps_a_file_that_was_changed(tmp_path, capsys):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/dapo.yaml").write_text("mine")
    assert main(["recipes", str(tmp_path)]) == 0
    assert "Kept your" in capsys.readouterr().out
    assert (tmp_path / "recipes/dapo.yaml").read_text() == "mine"
    assert (tmp_path / "launch/zero3.yaml").read_text() == (ROOT / "launch/zero3.yaml").read_text()


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="installs the last commit")
def test_from_a_git_url_and_from_a_wheel(tiny_model, tmp_path):
    programs, url = tmp_path / "venv/bin", f"git+{ROOT.as_uri()}"
    venv.create(programs.parent, with_pip=True)
    clean = {**os.environ, "PATH": f"{programs}:{os.defpath}", "PYTHONPATH": ""}
    run([sys.executable, "-m", "pip", "wheel", "--no-deps", url], tmp_path)
    (wheel,) = tmp_path.glob("grpo-*.whl")
    for name, source in {"git": url, "wheel": wheel}.items():
        (project := tmp_path / name).mkdir()

        def typed(line, succeeds=True, project=project):
            return run(line.split(), project, succeeds, env=clean)

        typed("pip uninstall --yes grpo")
        typed(f"pip install --no-compile --constraint {ROOT}/constraints.txt {source}")
        typed("grpo recipes")
        shipped = {path.relative_to(project) for path in project.rglob("*.*")}
        assert set(map(str, shipped)) == set(run(["git", "ls-files", "recipes", "launch"], ROOT).split())
        make_project(project, tiny_model)
        typed("accelerate launch --config_file launch/cpu_ddp.yaml recipes/grpo.py --config c.yaml")
        assert metrics(project / "run")[-1]["step"] == 2
        assert json.loads((project / "run/run.json").read_text())["world_size"] == 2
        typed("grpo report run")
    for arguments, extra in MISSING.items():
        printed = typed(f"grpo {arguments.format(model=tiny_model)}", succeeds=False)
        assert f"pip install 'grpo[{extra}]'" in printed and "Traceback" not in printed
