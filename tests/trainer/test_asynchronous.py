"""Whole runs through one real vLLM server."""

import shutil

import pytest
import torch
from transformers import TrainerCallback

from grpo.runtime.run_folder import RunFolder
from tests import tiny
from tests.runs import low_ids, metrics, rollouts, train
from tests.servers import TEMPERATURE
from tests.versions import (
    LONG_TAILED,
    Versions,
    assert_each_token_is_of_its_version,
    assert_every_group_is_accounted_for,
)


def through(server, **rollout):
    return {"temperature": TEMPERATURE, "vllm": {"urls": [server]}, **rollout}


def test_on_policy_it_learns_and_says_what_ran(served_model, server, tmp_path, capsys):
    train(served_model, tmp_path, max_steps=12, rollout=through(server, max_staleness=0), data={"eval_size": 2})
    before, *steps = metrics(tmp_path)
    assert steps[-1]["eval/reward"] > before["eval/reward"] + 0.1
    assert all(row["staleness/max"] == row["sampling/importance_truncated"] == 0 for row in steps)
    assert all(row["sampling/logprob_gap"] < 1e-4 and row["time/sampler_idle"] > 0 for row in steps)
    assert all(0 < row["time/delivery"] <= row["time/rollout"] for row in steps[1:])
    facts = RunFolder(tmp_path).facts()
    assert (facts["engine"], facts["delivery"], facts["versions"]["vllm"]) == ("vllm", "files", "0.32.0")
    assert "vLLM engine" in capsys.readouterr().out
    assert not list(tmp_path.glob(".vllm*"))


def test_stale_tokens_keep_their_versions_and_are_weighted(served_model, server, tmp_path):
    versions, rollout = Versions(), through(server, **LONG_TAILED)
    settings = {"rollout": rollout, "loss": {"importance_cap": 1.2}, "optim": {"learning_rate": 1e-3}}
    train(served_model, tmp_path, arguments={"callbacks": [versions]}, max_steps=7, **settings)
    assert_every_group_is_accounted_for(tmp_path)
    assert_each_token_is_of_its_version(tmp_path, versions.models)
    assert any(len(set(one["versions"])) > 1 for one in rollouts(tmp_path))
    assert max(row["staleness/max"] for row in metrics(tmp_path)) == 2
    for row in metrics(tmp_path):
        version, batch = row["step"] - 1, [one for one in rollouts(tmp_path) if one["step"] == row["step"]]
        model, tokens, truncated = versions.models[version], sum(len(one["versions"]) for one in batch), 0
        for one in batch:
            logprobs = tiny.plain_logprobs(model, one["prompt_ids"], one["completion_ids"], TEMPERATURE)
            weights = (logprobs.detach() - torch.tensor(one["logprobs"])).exp()
            truncated += (weights > 1.2).sum().item()
            (-one["advantage"] * (weights.clamp(max=1.2) * logprobs).sum() / tokens).backward()
        assert row["grad_norm"] == pytest.approx(tiny.take_gradient(model).norm().item(), rel=1e-3)
        assert row["sampling/importance_truncated"] == pytest.approx(truncated / tokens, abs=2 / tokens)
        assert row["staleness/max"] == version - min(min(one["versions"]) for one in batch)
    assert any(row["sampling/importance_truncated"] > 0 for row in metrics(tmp_path))


@pytest.fixture(scope="module")
def stopped(served_model, server, tmp_path_factory):
    """A run stopped at a checkpoint that holds complete groups and half-generated responses."""
    folder, versions = tmp_path_factory.mktemp("stopped"), Versions()

    def noted(completion_ids, log_extra, **_):
        log_extra("not json", [{1, 2}] * len(completion_ids))
        return low_ids(completion_ids)

    class StopWhenMixed(TrainerCallback):
        def on_save(self, args, state, control, **_):
            saved = RunFolder(folder).checkpoints.load(state.global_step)["scheduler"]
            drafts = [draft for group in saved["unfinished"] for draft in group["drafts"]]
            if any(group["trajectories"] for group in saved["buffer"]["groups"]) and any(
                len(draft["ids"]) and draft["finish_reason"] == "abort" for draft in drafts
            ):
                raise KeyboardInterrupt

    settings = {"max_steps": 60, "save_steps": 1, "optim": {"learning_rate": 1e-3}}
    arguments = {"callbacks": [versions, StopWhenMixed()]}
    with pytest.raises(KeyboardInterrupt):
        train(served_model, folder, noted, arguments=arguments, rollout=through(server, **LONG_TAILED), **settings)
    return folder, versions


def test_a_resume_goes_on_with_what_was_generated(stopped, served_model, server, tmp_path):
    shutil.copytree(stopped[0], tmp_path, dirs_exist_ok=True)
    checkpoints = RunFolder(tmp_path).checkpoints
    step = checkpoints.steps()[-1]
    saved, rollout = checkpoints.load(step)["scheduler"], through(server, **LONG_TAILED)
    arguments = {"callbacks": [stopped[1]]}
    train(served_model, tmp_path, arguments=arguments, rollout=rollout, max_steps=step + 4, resume=True)
    assert_every_group_is_accounted_for(tmp_path)
    assert_each_token_is_of_its_version(tmp_path, stopped[1].models)
    kept = {
        group["group_id"]: [one["sequences"][0] for one in group["trajectories"]] for group in saved["buffer"]["groups"]
    }
    for group_id, responses in (kept | {group["group_id"]: group["drafts"] for group in saved["unfinished"]}).items():
        trained = [one for one in rollouts(tmp_path) if one["group_id"] == group_id]
        for before, after in zip(responses, trained, strict=True):
            assert after["completion_ids"][: len(before["ids"])] == before["ids"].tolist()
            assert after["versions"][: len(before["ids"])] == before["versions"].tolist()


def test_an_on_policy_resume_drops_what_is_stale_and_counts_it(stopped, served_model, tmp_path):
    shutil.copytree(stopped[0], tmp_path, dirs_exist_ok=True)
    step = RunFolder(tmp_path).checkpoints.steps()[-1]
    train(served_model, tmp_path, max_steps=step + 1, resume=True)
    last = metrics(tmp_path)[-1]
    assert [last[key] for key in ("staleness/max", "groups/dropped/stale", "groups/held")] == [0, 4, 0]


def test_an_evaluation_amid_training_groups_keeps_its_own_figures(served_model, server, tmp_path):
    def marked(completion_ids, answer, log_metric, **_):
        log_metric("held_out", float(answer[0] == "held out"))
        return low_ids(completion_ids)

    arguments = {"eval_dataset": [{"prompt": "?", "answer": "held out"}]}
    train(
        served_model,
        tmp_path,
        marked,
        arguments=arguments,
        max_steps=4,
        eval_steps=1,
        rollout=through(server, **LONG_TAILED),
    )
    assert [row["eval/held_out"] for row in metrics(tmp_path)] == [1] * 5
    assert {row["held_out"] for row in metrics(tmp_path) if "held_out" in row} == {0}
    assert_every_group_is_accounted_for(tmp_path)


def test_a_dropped_group_is_replaced(served_model, server, tmp_path):
    def picky(completion_ids, answer, **_):
        return [None] * 4 if answer[0] == "001" else low_ids(completion_ids)

    train(served_model, tmp_path, picky, max_steps=5, rollout=through(server), data={"shuffle_dataset": False})
    last = metrics(tmp_path)[-1]
    assert [last[f"groups/{fate}"] for fate in ("started", "trained", "dropped/unscored", "held")] == [12, 10, 2, 0]
