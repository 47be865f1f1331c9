"""An agent that forks, from its run to the evaluations, the dry run and the report."""

import base64
import json
import re
import zlib
from hashlib import sha256
from itertools import count

import pytest
import yaml
from openai import OpenAI
from transformers import TrainerCallback

from grpo.cli import main
from grpo.models.packing import pack
from grpo.runtime.run_folder import RunFolder
from tests.evaluation.commands import results, write_rows
from tests.report.pages import Page
from tests.report.test_pictures import pictures_in
from tests.runs import SMALL, low_ids, metrics, read_lines, rollouts, sequences_of, train
from tests.servers import TEMPERATURE
from tests.tiny import make_model, make_tokenizer, plain_logprobs
from tests.tiny_vision import picture, save_vlm
from tests.versions import Versions

OURS = "tests.trainer.test_agent_runs"
SCREENSHOT = picture(7)
episode_numbers = count()


def user(content):
    return {"role": "user", "content": content}


def reply(client, messages):
    completion = client.chat.completions.create(model="any", messages=messages, max_tokens=4)
    return {"role": "assistant", "content": completion.choices[0].message.content}


def forking(topic, base_url, api_key):
    """Never says its row's prompt. It goes on, forks, and asks a sub-agent. Some episodes fail or return nothing."""
    number = next(episode_numbers)
    client = OpenAI(base_url=base_url, api_key=api_key)
    if number % 4 == 3:
        raise RuntimeError("down")
    opening = [user(f"Episode {number} on {topic}")]
    opening.append(reply(client, opening))
    reply(client, [*opening, user("Go on.")])
    reply(client, [*opening, user("Or else?")])
    reply(client, [user("Sum up.")])
    return number if number % 2 else None


def looking(prompt, base_url, api_key):
    """Shows the row's picture, and then in a fork one of its own."""
    client = OpenAI(base_url=base_url, api_key=api_key)
    opening = [*prompt, reply(client, prompt)]
    reply(client, [*opening, user("Go on.")])
    url = f"data:image/png;base64,{base64.b64encode(SCREENSHOT).decode()}"
    reply(client, [*opening, user([{"type": "image_url", "image_url": {"url": url}}])])


def fingerprint(prompts, completions, completion_ids, env_reward, topic, **_):
    """A score that changes with anything that a reward is given."""
    given = zip(prompts, completions, completion_ids, env_reward, topic, strict=True)
    texts = (json.dumps(one, default=lambda image: image.tobytes().hex()) for one in given)
    return [zlib.crc32(text.encode()) / 2**32 for text in texts]


def talking(turns, forgets, base_url, api_key):
    """Sends each reply back whole, or if it `forgets`, sends other words in its place."""
    client = OpenAI(base_url=base_url, api_key=api_key)
    messages = [user("A task of some length. " * 4)]
    for _ in range(turns):
        written = reply(client, messages)
        messages += [written | {"content": "Done."} if forgets else written, user("Go on.")]


def write_config(folder, model, agent, **columns):
    rows = [{"prompt": f"Row {number}", "topic": f"topic {number}", **columns} for number in range(8)]
    settings = {
        "model": model,
        "output_dir": str(folder / "run"),
        "data": {"path": write_rows(folder / "rows.jsonl", rows), "eval_size": 2},
        "rewards": [f"{OURS}:fingerprint"],
        "episodes": {"agent": f"{OURS}:{agent}"},
        "rollout": SMALL["rollout"] | {"max_completion_length": 32},
    }
    (folder / "train.yaml").write_text(yaml.safe_dump(SMALL | settings))
    return ["train", "--config", str(folder / "train.yaml")]


def assert_rewards_get_the_same_again(folder, rows, output):
    results(
        "eval-reward", output, rollouts=str(folder), rewards=[f"{OURS}:fingerprint"], trusted=[f"{OURS}:fingerprint"]
    )
    scores = [score for row in read_lines(output / "scores.jsonl") for score in row["scores"]]
    assert scores == [row["reward"] for row in rows if row["extras"]["end"] != "crash"]


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    """Two steps, of which the second follows a resume."""
    folder = tmp_path_factory.mktemp("agent")
    command = write_config(folder, tiny_model, "forking")
    assert main([*command, "--max_steps", "1"]) == 0
    assert main([*command, "--resume"]) == 0
    return folder / "run"


def test_a_run_logs_every_branch_and_the_task(run):
    rows = rollouts(run)
    scored = [row for row in rows if row["reward"] is not None]
    assert (len(rows), len(scored)) == (16, 12)
    assert {row["extras"]["env_reward"] is None for row in scored} == {True, False}
    for row in scored:
        assert row["task"] == {"prompt": [user(f"Row {row['prompt_id']}")]}
        first, fork, summary = (make_tokenizer().decode(one["prompt_ids"]) for one in sequences_of(row))
        assert first == f"<s>user:{row['prompt'][0]['content']}<end>assistant:"
        assert fork.startswith(first) and fork.endswith("user:Or else?<end>assistant:")
        assert summary == "<s>user:Sum up.<end>assistant:"
    assert all(step["sampling/logprob_gap"] < 1e-4 and step["grad_norm"] > 0 for step in metrics(run)[1:])


def test_eval_reward_gives_rewards_what_the_run_gave_them(run, tmp_path):
    assert_rewards_get_the_same_again(run, rollouts(run), tmp_path / "ranked")


def test_an_evaluation_of_the_run_plays_its_agent(run, tmp_path):
    settings = yaml.safe_load((run.parent / "train.yaml").read_text())
    given = {"data": settings["data"], "rewards": settings["rewards"], "rollout": {"group_size": 4}}
    measured = results("eval", tmp_path / "eval", model=str(run), **given)
    rows = read_lines(tmp_path / "eval/responses.jsonl")
    assert (measured["responses"], measured["failures"]) == (8, 2)
    assert {len(row["extras"]["messages"]) for row in rows} == {0, 7}
    assert_rewards_get_the_same_again(tmp_path / "eval", rows, tmp_path / "ranked")


def test_the_report_shows_each_episodes_prompt_and_messages(run, tmp_path):
    group = Page(tmp_path / "page.html", run).collections()[0]["groups"][0]
    rows = rollouts(run)[:4]
    assert group["prompt"] == f"user: Row {rows[0]['prompt_id']}"
    for shown, row in zip(group["responses"], rows, strict=True):
        assert shown["opening"]["prompt"] == f"user: {row['prompt'][0]['content']}"
        assert shown["tokens"] == sum(len(one["completion_ids"]) for one in sequences_of(row))
        assert ("user: Or else?" in shown["text"]) == (row["reward"] is not None)


def test_a_dry_run_shows_what_each_branch_reads(tiny_model, tmp_path, capsys):
    assert main([*write_config(tmp_path, tiny_model, "forking"), "--dry_run"]) == 0
    shown = capsys.readouterr().out
    assert len(set(re.findall(r"<s>user:Episode (\d+) on topic", shown))) == 3
    assert len(re.findall(r"branch 1 reads \d+ tokens of sequence 0, then 'Or else\?<end>assistant:'", shown)) == 3
    assert len(re.findall(r"branch 2 reads 6 tokens of sequence \d, then 'Sum up.<end>assistant:'", shown)) == 3


def test_an_agents_own_pictures_are_kept_beside_its_rows(tmp_path, capsys):
    (tmp_path / "row.png").write_bytes(picture(width=48))
    command = write_config(tmp_path, save_vlm(tmp_path / "vlm"), "looking", image="row.png")
    assert main([*command, "--dry_run", "--max_steps", "1"]) == 0
    assert re.search(r"branch 1 reads .*\[image 2: \d+ x \d+ pixels", capsys.readouterr().out)
    assert main([*command, "--max_steps", "1"]) == 0
    run = tmp_path / "run"
    digests = [sha256(data).hexdigest() for data in (picture(width=48), SCREENSHOT)]
    assert [one["images"] for one in sequences_of(rollouts(run)[0])] == [digests[:1], digests]
    assert metrics(run)[1]["sampling/logprob_gap"] < 1e-4

    results("eval", tmp_path / "eval", "--config", run / "config.yaml")
    for folder, rows in ((run, rollouts(run)), (tmp_path / "eval", read_lines(tmp_path / "eval/responses.jsonl"))):
        assert_rewards_get_the_same_again(folder, rows, tmp_path / f"ranked-{folder.name}")
        page = Page(tmp_path / "page.html", folder)
        group = page.collections()[0]["groups"][0]
        assert (group["images"], group["responses"][0]["images"]) == (digests[:1], digests[1:])
        assert pictures_in(page).keys() == set(digests)


@pytest.mark.parametrize("forgets", [False, True])
def test_neither_the_engine_nor_the_learner_computes_an_episodes_history_again(forgets, tmp_path, monkeypatch):
    learned = []
    monkeypatch.setattr("grpo.learner.passes.pack", lambda *given: learned.append(pack(*given)) or learned[-1])
    make_model(max_position_embeddings=4096).save_pretrained(tmp_path / "model")
    make_tokenizer().save_pretrained(tmp_path / "model")
    for turns in (4, 40):
        folder = tmp_path / str(turns)
        train(
            str(tmp_path / "model"),
            folder,
            rows=[{"prompt": "Q", "turns": turns, "forgets": forgets}],
            arguments={"agent": talking},
            max_steps=1,
            episodes={"max_turns": turns},
            rollout={"group_size": 2, "prompts_per_step": 1, "max_completion_length": 4 * turns},
        )
        episodes = list(map(sequences_of, rollouts(folder)))
        assert [len(one) for one in episodes] == [turns if forgets else 1] * 2
        # An episode has the ids of its last sequence, and each earlier branch adds its reply.
        own = sum(len(one[-1]["prompt_ids"]) + sum(len(part["completion_ids"]) for part in one) for one in episodes)
        assert 0.5 * own < sum(len(batch.tree.ids) for batch in learned[-1]) <= own
        assert 0.5 * own < metrics(folder)[0]["rollout/tokens_computed"] <= 1.1 * own


@pytest.mark.slow
def test_held_episodes_outlive_a_checkpoint_and_keep_their_versions(served_model, server, tmp_path):
    def held_groups(step):
        saved = RunFolder(tmp_path).checkpoints.load(step)["scheduler"]["buffer"]["groups"]
        return {group["group_id"]: group["trajectories"] for group in saved if group["trajectories"]}

    class StopWhenHolding(TrainerCallback):
        def on_save(self, args, state, control, **_):
            if held_groups(state.global_step):
                raise KeyboardInterrupt

    def play(*callbacks, **settings):
        rollout = {"temperature": TEMPERATURE, "vllm": {"urls": [server]}, "max_completion_length": 32}
        rows = [{"prompt": "Q", "turns": turns, "forgets": True} for turns in (2, 2, 6)]
        arguments = {"agent": talking, "callbacks": [versions, *callbacks]}
        train(
            served_model, tmp_path, low_ids, rows, arguments, rollout=rollout, optim={"learning_rate": 1e-3}, **settings
        )

    versions = Versions()
    with pytest.raises(KeyboardInterrupt):
        play(StopWhenHolding(), max_steps=60, save_steps=1)
    step = RunFolder(tmp_path).checkpoints.steps()[-1]
    held = held_groups(step)
    play(max_steps=step + 3, resume=True)

    rows = rollouts(tmp_path)
    for group_id, saved in held.items():
        assert [row["completion"] for row in rows if row["group_id"] == group_id] == [one["text"] for one in saved]
    for figures in metrics(tmp_path):
        branches = [one for row in rows if row["step"] == figures["step"] for one in sequences_of(row)]
        assert figures["staleness/max"] == figures["step"] - 1 - min(min(one["versions"]) for one in branches)
        for one in branches:
            for place, version in enumerate(one["versions"]):
                model = versions.models[version]
                expected = plain_logprobs(model, one["prompt_ids"], one["completion_ids"], TEMPERATURE)[place]
                assert one["logprobs"][place] == pytest.approx(expected.item(), abs=1e-3)
    assert any(figures["staleness/max"] for figures in metrics(tmp_path))
