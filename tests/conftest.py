import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from grpo.rollout.engines.vllm import extension
from grpo.rollout.engines.vllm.inspection import NCCL_FLAG
from tests.runs import ROOT
from tests.servers import own_server, save_model
from tests.tiny import make_model, make_tokenizer

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
torch.backends.cudnn.allow_tf32 = False  # or in fp32 a vision tower's convolution would round, unlike its reference


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps tests that share a process on one xdist worker: those of the vLLM server, and otherwise each file's."""
    for item in items:
        group = "vllm" if "served_model" in item.fixturenames else item.module.__name__
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a two-layer Llama with a tied head."""
    folder = tmp_path_factory.mktemp("llama")
    make_model(tie_word_embeddings=True).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def movable_model(tmp_path_factory):
    """The same in fp16, which loading converts. Otherwise a CPU's weights stay mapped from the file, and never move."""
    folder = tmp_path_factory.mktemp("movable")
    make_model(tie_word_embeddings=True).half().save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def no_weights(monkeypatch):
    """Fails a test that gets as far as loading a model's weights."""
    monkeypatch.setattr("grpo.learner.loading.load_model", lambda *_, **__: pytest.fail("the model was loaded"))


@pytest.fixture
def gsm8k():
    folder = Path(os.environ.get("GSM8K") or ROOT.parent / "shared/data/gsm8k")
    if not (folder / "train.jsonl").exists():
        pytest.skip("set GSM8K to a folder with GSM8K's train.jsonl and test.jsonl")
    return folder


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return request.param


@pytest.fixture(scope="session")
def served_model(tmp_path_factory):
    """The folder of a two-layer Llama that vLLM can run, with a tied head."""
    return save_model(tmp_path_factory.mktemp("served"), tie_word_embeddings=True)


@pytest.fixture(scope="session")
def server(served_model, tmp_path_factory):
    """One real server for the quick tests, since a start takes most of a minute. It takes weights in every way."""
    extra_args = [*NCCL_FLAG, "--worker-extension-cls", "extension_with_gloo.WithGloo"]
    environment = {"PYTHONPATH": f"{extension.FOLDER}:{ROOT / 'tests/vllm_worker'}"}
    log = tmp_path_factory.mktemp("server") / "log"
    with own_server(served_model, log, environment=environment, vllm={"extra_args": extra_args}) as url:
        yield url
