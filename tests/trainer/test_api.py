"""What users of transformers' trainers expect of one."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import fmean

import pytest
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback

from grpo.runtime.errors import RunError, UserError
from tests.runs import ROWS, assert_same_run, make_trainer, metrics, rollouts, train


def test_epochs_and_shares_become_steps(tiny_model, tmp_path):
    class Epochs(TrainerCallback):
        def on_epoch_end(self, args, state, control, **_):
            ends.append(state.global_step)

    settings = {"num_train_epochs": 2.5, "save_strategy": "epoch", "optim": {"warmup_ratio": 0.25}}
    trainer, ends = make_trainer(tiny_model, tmp_path, **settings), []
    trainer.add_callback(Epochs)
    output = trainer.train()
    rows = metrics(tmp_path)  # seven prompts make three whole steps of two
    assert [row["learning_rate"] for row in rows] == [0, 0.005, *[0.01] * 6]
    assert sorted(path.name for path in tmp_path.glob("checkpoints/*")) == ["step-3", "step-6", "step-8"]
    assert (output.global_step, output.training_loss, ends) == (8, fmean(row["loss"] for row in rows), [4, 7])
    with pytest.raises(UserError, match="num_train_epochs counts epochs"):
        make_trainer(tiny_model, tmp_path, rows=Dataset.from_list(ROWS).to_iterable_dataset(), **settings)


def test_resume_from_checkpoint(tiny_model, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    train(tiny_model, whole, max_steps=3, save_steps=1)
    with pytest.raises(UserError, match="has no checkpoint"):
        make_trainer(tiny_model, parts).train(resume_from_checkpoint=True)
    train(tiny_model, parts, max_steps=1)
    make_trainer(tiny_model, parts, max_steps=2).train(resume_from_checkpoint=True)
    make_trainer(tiny_model, parts, max_steps=3).train(str(parts / "checkpoints/step-2"))
    assert_same_run(whole, parts)

    make_trainer(tiny_model, tmp_path / "branch", max_steps=3).train(whole / "checkpoints/step-1")
    assert rollouts(tmp_path / "branch") == [one for one in rollouts(whole) if one["step"] > 1]
    for asked, settings, message in [
        (whole / "checkpoints/step-1", {}, "set another output_dir"),
        (whole / "final", {}, "not one of grpo's checkpoints"),
        (True, {"seed": 1}, "seed = 1"),
    ]:
        with pytest.raises(UserError, match=message):
            make_trainer(tiny_model, whole, max_steps=4, **settings).train(asked)
    with pytest.raises(UserError, match="already holds a run"):
        make_trainer(tiny_model, whole).save_model()
    assert_same_run(whole, parts)


def test_evaluate_gives_what_the_run_logs_and_changes_nothing(tiny_model, tmp_path):
    def reward(completion_ids, answer, **_):
        return [int(one) + ids[0] / 1000 for one, ids in zip(answer, completion_ids, strict=True)]

    arguments = {"rewards": reward, "arguments": {"eval_dataset": ROWS[:3]}}
    train(tiny_model, tmp_path / "plain", **arguments)
    trainer = make_trainer(tiny_model, tmp_path / "asked", **arguments)
    before, _, after = trainer.evaluate(), trainer.train(), trainer.evaluate()
    assert_same_run(tmp_path / "plain", tmp_path / "asked")
    logged = [row["eval/reward"] for row in metrics(tmp_path / "plain") if "eval/reward" in row]
    assert [before["eval_reward"], after["eval_reward"]] == logged
    assert 6 <= trainer.evaluate(Dataset.from_list(ROWS[6:]), "test")["test_reward"] < 6.3
    with pytest.raises(UserError, match="needs 'answer', which eval_dataset does not have"):
        trainer.evaluate([{"prompt": "Hi"}])
    with pytest.raises(UserError, match="nothing to evaluate on"):
        make_trainer(tiny_model, tmp_path / "none").evaluate()


def test_the_ending_of_a_transformers_script(tiny_model, tmp_path):
    trainer = make_trainer(tiny_model, tmp_path)
    result = trainer.train()
    trainer.log_metrics("train", result.metrics)
    trainer.save_metrics("train", result.metrics)
    trainer.save_state()
    trainer.save_model()
    if trainer.accelerator.is_main_process:
        trainer.create_model_card(tags=["mine"])
    assert json.loads((tmp_path / "train_results.json").read_text()) == result.metrics
    assert json.loads((tmp_path / "trainer_state.json").read_text())["log_history"] == metrics(tmp_path)
    assert "- mine" in (tmp_path / "README.md").read_text()
    assert AutoModelForCausalLM.from_pretrained(tmp_path).lm_head.weight.equal(trainer.model.lm_head.weight)
    train(tiny_model, tmp_path, max_steps=3, resume=True)


def test_what_would_lose_work_or_be_half_applied_is_refused(tiny_model, tmp_path):
    def with_adapter(model, alpha, folder="run", **settings):
        adapter = LoraConfig(r=2, lora_alpha=alpha)
        return make_trainer(model, tmp_path / folder, arguments={"peft_config": adapter}, **settings)

    base, other = (AutoModelForCausalLM.from_pretrained(tiny_model) for _ in range(2))
    other.model.norm.weight.data += 1
    first = with_adapter(base, 2)
    first.train()
    first.args.temperature = 0.3
    (tmp_path / "trl/checkpoint-500").mkdir(parents=True)
    for attempt, message in [
        (first.train, "rollout.temperature was changed"),
        (lambda: with_adapter(base, 2, "new"), "already has an adapter inside it"),
        (lambda: with_adapter(tiny_model, 64, max_steps=3).train(True), "lora_alpha = 64, but the run .* had 2"),
        (lambda: with_adapter(other, 2, max_steps=3).train(True), "other frozen weights"),
        (lambda: with_adapter(tiny_model, 2).save_model(tmp_path / "run"), "already holds a run"),
        (lambda: make_trainer(tiny_model, tmp_path / "trl", resume=True), "holds checkpoint-500"),
        (
            lambda: make_trainer(tiny_model, tmp_path / "new", arguments={"rollout_func": id}),
            "no argument rollout_func",
        ),
    ]:
        with pytest.raises(UserError, match=message):
            attempt()


class Hub(BaseHTTPRequestHandler):
    """The routes that the real client calls to make a repository and commit small files. The Hub is out of reach."""

    def do_GET(self):
        self.send_response(200 if self.path.endswith("/auth-check/write") and self.server.is_writable else 403)
        self.end_headers()

    def do_POST(self):
        body, site = self.rfile.read(int(self.headers["Content-Length"])), f"http://{self.headers['Host']}"
        reply, status = {}, 200 if self.headers["Authorization"] == "Bearer key" else 401
        if self.path == "/api/repos/create":
            self.server.made = json.loads(body)
            reply = {"url": f"{site}/me/{self.server.made['name']}"}
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            reply = {"files": [{"path": one["path"], "uploadMode": "regular", "shouldIgnore": False} for one in files]}
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            self.server.files |= {one["path"]: base64.b64decode(one["content"]) for one in files}
            reply = {"commitUrl": f"{site}/me/run/commit/abc", "commitOid": "abc"}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {}
        server.is_writable = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "key")
        yield server
        server.shutdown()


@pytest.mark.parametrize(("token", "is_writable"), [("wrong", True), ("key", False)])
def test_a_push_that_will_be_refused_is_found_before_the_first_step(
    tiny_model, tmp_path, monkeypatch, hub, token, is_writable
):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.is_writable = is_writable
    trainer = make_trainer(tiny_model, tmp_path, push_to_hub=True, hub_model_id="run")
    with pytest.raises(ValueError, match="the Hub would refuse the push to run"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_push_to_hub_uploads_the_model_alone_and_a_refusal_loses_nothing(tiny_model, tmp_path, monkeypatch, hub):
    class TokenExpires(TrainerCallback):
        def on_train_end(self, *_, **__):
            monkeypatch.setenv("HF_TOKEN", "wrong")

    settings = {"push_to_hub": True, "hub_private_repo": True, "arguments": {"callbacks": [TokenExpires()]}}
    trainer = make_trainer(tiny_model, tmp_path / "run", **settings)
    with pytest.raises(RunError, match=r"Cannot push to run\. The model is safe in"):
        trainer.train()
    url = trainer.push_to_hub(token="key", dataset_name="some/data")
    assert url.endswith("/me/run/commit/abc") and trainer.hub_model_id == "me/run"
    assert hub.made.get("private") or hub.made["visibility"] == "private"
    assert hub.files == {path.name: path.read_bytes() for path in (tmp_path / "run/final").iterdir()}
    assert b"some/data" in hub.files["README.md"] and "model.safetensors" in hub.files
