"""Models that come with Python code, which runs only under `trust_remote_code`."""

import json
import os
import sys
import uuid

import pytest
import torch

from grpo.models.checkpoints import StoredPolicy
from grpo.models.config import ExportConfig
from grpo.models.standalone import export_checkpoint
from grpo.models.weights import Weights
from grpo.runtime.errors import UserError
from tests import tiny
from tests.models.test_saving import as_its_card_says
from tests.ranks import launching
from tests.runs import make_trainer, metrics, train

CODE = """
import os
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

os.environ["OWN_CODE_RAN"] = "yes"


class OwnConfig(LlamaConfig):
    model_type = "MODEL_TYPE"


class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig


class OwnTokenizer(PreTrainedTokenizerFast):
    pass
"""
TRUST = {"trust_remote_code": True}
SAMPLE = tiny.make_sample(range(10), range(40, 50))


@pytest.fixture
def own_model(tmp_path, monkeypatch):
    """A folder whose model type is new to this process, since transformers remembers those that it has trusted."""
    monkeypatch.setenv("OWN_CODE_RAN", "no")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path.parent / "modules"))
    model_type = f"own_{uuid.uuid4().hex}"
    folder = tmp_path / "base"
    tiny.make_model().save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    (folder / "own.py").write_text(CODE.replace("MODEL_TYPE", model_type))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    update(folder / "config.json", model_type=model_type, auto_map=classes, architectures=["OwnForCausalLM"])
    tokenizers = {"AutoTokenizer": [None, "own.OwnTokenizer"]}
    update(folder / "tokenizer_config.json", tokenizer_class="OwnTokenizer", auto_map=tokenizers)
    return str(folder)


def update(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_own_code_does_not_run_unless_it_is_trusted(own_model, tmp_path):
    with pytest.raises(UserError, match=r"set loading\.trust_remote_code to true"):
        make_trainer(own_model, tmp_path / "run")
    assert os.environ["OWN_CODE_RAN"] == "no"


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 4])
def test_a_trusted_model_trains_resumes_and_exports(own_model, tmp_path, rank):
    run = tmp_path / "run"
    settings = {"loading": TRUST, "lora": {"rank": rank}, "precision": "bf16"}
    train(own_model, run, max_steps=1, **settings)
    trainer = train(own_model, run, max_steps=2, resume=True, **settings)
    assert [row["step"] for row in metrics(run)] == [1, 2]
    assert type(trainer.model.config).__name__ == "OwnConfig"
    with torch.no_grad():
        trained = tiny.plain_logprobs(trainer.model, range(10), range(40, 50))

    export_checkpoint(ExportConfig(model=str(run), output_dir=str(tmp_path / "exported"), **TRUST))
    for folder in (run / "final", tmp_path / "exported"):
        with torch.no_grad():
            found = tiny.plain_logprobs(as_its_card_says(folder), range(10), range(40, 50))
        assert (found - trained).abs().mean() < 0.05
    stored = Weights(StoredPolicy(str(run), **TRUST).load("bf16")).logprobs(SAMPLE, 1.0)
    assert (stored - trained).abs().mean() < 0.05


@pytest.mark.slow
def test_a_ray_worker_gets_the_trusted_code(own_model, tmp_path):
    rollout = {"engine": "local", "ray": {"workers": 1, "gpus": 0}}
    train(own_model, tmp_path / "run", loading=TRUST, rollout=rollout)
    assert len(metrics(tmp_path / "run")) == 2


@pytest.mark.slow
def test_a_stored_run_cannot_trust_itself(own_model, tmp_path):
    """In a new process, which has not imported the code yet."""
    train(own_model, tmp_path / "run", max_steps=1, loading=TRUST, lora={"rank": 4})
    script = (
        "import os, pytest\n"
        "from grpo.models.checkpoints import StoredPolicy\n"
        "from grpo.runtime.errors import UserError\n"
        "os.environ['OWN_CODE_RAN'] = 'no'\n"
        "for name in ('run', 'run/final'):\n"
        "    pytest.raises(UserError, StoredPolicy, name).match('--trust_remote_code true')\n"
        "assert os.environ['OWN_CODE_RAN'] == 'no'\n"
    )
    launching.run([sys.executable, "-c", script], tmp_path)
