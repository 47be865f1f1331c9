"""A teacher behind a real vLLM server, and behind a relay that spoils that server's replies."""

import json
import socket
import threading
import urllib.request
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from transformers import AutoModelForCausalLM

from grpo import GRPOConfig
from grpo.cli import main
from grpo.runtime.errors import RunError, UserError
from tests import tiny, tiny_vision
from tests.algorithms.teachers.examples import save_teacher, with_swapped
from tests.algorithms.teachers.test_gradient import open_teacher
from tests.algorithms.teachers.test_runs import PICTURED
from tests.ranks.launching import make_project
from tests.runs import make_trainer, metrics, train
from tests.servers import own_server, save_model

pytestmark = pytest.mark.slow  # it starts a server of its own, since other tests replace the shared one's weights
KEY = "sk-Teacher0123456789abcdef"


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("teacher"), seed=1)


@pytest.fixture(scope="module")
def url(teacher, tmp_path_factory):
    """As `vllm serve MODEL` starts it, but for its key."""
    log = tmp_path_factory.mktemp("server") / "log"
    environment = {"VLLM_API_KEY": KEY, "VLLM_SERVER_DEV_MODE": "0"}
    with own_server(teacher, log, environment=environment, without=["--enable-scale-out"]) as address:
        yield address


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)


@pytest.fixture
def relay(url, monkeypatch):
    """A server that passes requests on. Each of its `faults` makes the status and body of one reply with log-probs."""
    monkeypatch.setattr("grpo.algorithms.teachers.vllm._SECONDS_BEFORE_RETRIES", (0.01, 0.01, 0.01))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or None
            path = self.path.removeprefix(f"/{KEY}")
            headers = {"Content-Type": "application/json", "Authorization": self.headers["Authorization"]}
            status, reply = 200, json.load(opener.open(urllib.request.Request(url + path, body, headers)))
            if path == "/v1/completions" and server.faults:
                status, reply = server.faults.popleft()(reply)
            if path == "/v1/models":
                reply["data"] += server.more_models
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.faults = deque()
        server.more_models = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def with_last_logprob(value):
    def spoil(reply):
        for entry in reply["choices"][0]["prompt_logprobs"][-1].values():
            entry["logprob"] = value
        return 200, reply

    return spoil


def cut_short(reply):
    reply["choices"][0]["prompt_logprobs"].pop()
    return 200, reply


def crash(_):
    return 500, {"error": f"out of memory, for the key {KEY}"}


def test_the_servers_logprobs_are_plain_transformers(url, teacher):
    """The prompts are long enough for the server's prefix cache, and are sent twice."""
    model = AutoModelForCausalLM.from_pretrained(teacher)
    prompt = [token % 250 for token in range(300)]
    mask = [True, False, False, True, True, False]
    sequences = [tiny.make_sequence(prompt, range(start, start + 6), mask) for start in (7, 254, 40)]
    expected = [tiny.plain_logprobs(model, prompt, one.ids).detach()[mask] for one in sequences]
    opened = open_teacher(GRPOConfig(loss={"teacher": f"{url}/v1/"}), tiny.make_model())
    for _ in range(2):
        torch.testing.assert_close(opened.logprobs(tiny.as_samples(sequences)), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_a_run_with_the_server_is_the_run_with_the_local_teacher(tiny_model, url, teacher, tmp_path, temperature):
    settings = {"optim": {"adam_epsilon": 1.0}, "data": {"eval_size": 2}, "rollout": {"temperature": temperature}}
    for name, place in (("served", url), ("local", teacher)):
        train(tiny_model, tmp_path / name, [], loss={"teacher": place, "teacher_temperature": 1}, **settings)
    for name in ("teacher/kl", "eval/teacher/kl", "grad_norm"):
        served, local = ([row[name] for row in metrics(tmp_path / one) if name in row] for one in ("served", "local"))
        assert len(served) == 2
        assert served == pytest.approx(local, rel=1e-4)


@pytest.mark.usefixtures("no_weights")
def test_a_server_that_cannot_teach_is_refused_before_any_weights_load(tiny_model, url, tmp_path, monkeypatch):
    def refused(message, model=tiny_model, loss=None, **settings):
        with pytest.raises(UserError, match=message):
            make_trainer(model, tmp_path / "run", [], loss={"teacher": url, **(loss or {})}, **settings)

    swapped = save_teacher(tmp_path / "swapped", tokenizer=with_swapped("a", "b"))
    refused("another vocabulary .* id 64 is 'b' for the student, and 'a' for the teacher", swapped)
    refused("id 260 is '<a>' for the student, and no token", loading={"added_tokens": ["<a>"]})
    long = save_teacher(tmp_path / "long", max_position_embeddings=4096)
    refused(r"--max-model-len \d+ or more", long, rollout={"max_completion_length": 2000})
    refused("at a temperature of 1, not 0.7", rollout={"temperature": 0.7})
    refused(r"Set loss\.teacher_name to one of", loss={"teacher_name": "other"})
    refused(r"did not answer in 1e-06 s \(loss\.teacher_timeout\)", loss={"teacher_timeout": 1e-6})
    refused("not sent images", tiny_vision.save_vlm(tmp_path / "vlm", "qwen3_vl"), rows=PICTURED)
    refused("no vLLM server that can be a teacher .* 404", loss={"teacher": f"{url}/elsewhere"})
    refused(r"also in rollout\.vllm\.urls", rollout={"vllm": {"urls": [url]}})
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        refused("its connection failed", loss={"teacher": f"http://127.0.0.1:{unserved.getsockname()[1]}"})
    monkeypatch.delenv("VLLM_API_KEY")
    refused("set VLLM_API_KEY")


def test_a_student_with_spare_embeddings_is_accepted(url, tmp_path):
    train(save_teacher(tmp_path / "student", vocab_size=320), tmp_path / "run", [], loss={"teacher": url})
    assert all(row["teacher/kl"] > 0 for row in metrics(tmp_path / "run"))


def test_among_several_models_the_teacher_must_be_named(relay, teacher):
    relay.more_models = [{"id": "tuned", "root": "/adapters/tuned", "max_model_len": None}]
    with pytest.raises(UserError, match=r"loss\.teacher_name to one of .* tuned"):
        open_teacher(GRPOConfig(loss={"teacher": relay.url}), tiny.make_model())
    named = open_teacher(GRPOConfig(loss={"teacher": relay.url, "teacher_name": teacher}), tiny.make_model())
    assert named.logprobs([tiny.make_sample([3], [4])])[0].item() < 0


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (crash, "with 500"),
        (cut_short, "cannot be read"),
        (with_last_logprob(-9999.0), "not finite"),
        (with_last_logprob(None), "not finite"),
        (with_last_logprob(7.5), "logits and not log-probs"),
    ],
)
def test_a_failure_is_tried_again_and_is_never_a_score(relay, fault, message):
    opened = open_teacher(GRPOConfig(loss={"teacher": relay.url}), tiny.make_model())
    samples = [tiny.make_sample([3, 4], [start, 9]) for start in (5, 6, 7)]
    expected = opened.logprobs(samples)
    relay.faults.append(fault)
    torch.testing.assert_close(opened.logprobs(samples), expected, rtol=0, atol=1e-5)
    relay.faults.extend([fault] * 4)
    with pytest.raises(RunError, match=message):
        opened.logprobs(samples[:1])


def test_a_run_that_loses_its_teacher_saves_and_shows_no_key(tiny_model, relay, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    _, *arguments = make_project(tmp_path, tiny_model, rewards=[])
    command = ["train", *arguments, "--loss.teacher", f"{relay.url}/{KEY}"]
    relay.faults.extend([lambda reply: (200, reply)] * (1 + 8) + [crash] * 100)  # the probe and the first step pass
    assert main(command) == 1
    assert [row["step"] for row in metrics(tmp_path / "run")] == [1]
    relay.faults.clear()
    assert not main([*command, "--resume"])
    assert [row["step"] for row in metrics(tmp_path / "run")] == [1, 2]

    said = "".join(capsys.readouterr())
    assert "out of memory" in said
    assert KEY not in said
    assert not [path for path in (tmp_path / "run").rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
