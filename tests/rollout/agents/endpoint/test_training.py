"""Whole runs of users' agents. The reference is plain transformers, on each call alone."""

import base64
import json
import threading
from copy import deepcopy
from dataclasses import replace
from itertools import product

import numpy as np
import openai
import pytest
import torch
from openai import OpenAI
from transformers import AutoModelForCausalLM

from grpo.cli import main
from grpo.learner.sharding.replicated import Replicated
from grpo.rollout.agents.endpoint import episode
from grpo.rollout.agents.endpoint.agent import EndpointAgent
from grpo.rollout.engines.fleet import Fleet
from grpo.runtime import cluster
from grpo.runtime.errors import RunError, UserError
from tests import tiny_vision
from tests.evaluation.commands import results, write_rows
from tests.rollout.agents.endpoint import agents
from tests.rollout.agents.endpoint.serving import ask, user
from tests.rollout.agents.test_real_templates import real_tokenizer
from tests.rollout.remote.test_episodes import on_workers
from tests.runs import ROWS, make_trainer, metrics, rollouts, sequences_of, train
from tests.servers import CPU_VLLM, SHAPE
from tests.tiny import make_model, plain_logprobs, relative_error, take_gradient

RETURN = "grpo.rewards:episode_return"
CHATS = f"{agents.__file__}:chats"
TEMPERATURE = 0.7


def run(model, folder, agent, rewards=RETURN, rollout=(), episodes=(), **more):
    """Trains an agent that is a function or a setting's name for one."""
    named = {"agent": agent} if isinstance(agent, str) else {}
    rollout = {"max_completion_length": 100, "temperature": TEMPERATURE, **dict(rollout)}
    settings = {"max_steps": 1, "rollout": rollout, "episodes": named | dict(episodes)} | more
    return train(model, folder, rewards, arguments={} if named else {"agent": agent}, **settings)


@pytest.fixture(scope="module")
def thinking_model(tmp_path_factory):
    """A random model under Qwen3's template, which strips old thinking. Many of its tokens are a thought or a call."""
    tokenizer = deepcopy(real_tokenizer("qwen3"))
    call = '<tool_call>\n{{"arguments":{{"b":{},  "a":1}}, "name": "add"}}\n</tool_call>'
    tokenizer.add_tokens([call.format(number) for number in range(40)])
    tokenizer.add_tokens([f"<think>\nHm {number}.\n</think>\n\n" for number in range(60)])
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    model = make_model(vocab_size=len(tokenizer), max_position_embeddings=4096, eos_token_id=end, **SHAPE)
    folder = tmp_path_factory.mktemp("thinking")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def calls(monkeypatch):
    """Each request that the engine answered, with its answer. A row's extras get the number of its conversation."""
    noted = []
    generate = episode.generate_to_end
    play = EndpointAgent.run

    async def noting(engine, request):
        noted.append((request, await generate(engine, request)))
        return noted[-1][1]

    async def numbered(agent, attempt):
        result = await play(agent, attempt)
        extras = result.trajectory.extras | {"conversation": attempt.seed}
        return replace(result, trajectory=replace(result.trajectory, extras=extras))

    monkeypatch.setattr(episode, "generate_to_end", noting)
    monkeypatch.setattr(EndpointAgent, "run", numbered)
    return noted


@pytest.fixture
def gradients(monkeypatch):
    noted = []
    update = Replicated.update

    def noting(layout):
        noted.append(torch.cat([weight.grad.flatten() for weight in layout.trained.values()]))
        return update(layout)

    monkeypatch.setattr(Replicated, "update", noting)
    return noted


def assert_equals_each_call_alone(model_folder, folder, calls, gradient):
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    rows = {row["extras"]["conversation"]: row for row in rollouts(folder)}
    assert all(row["reward"] is not None for row in rows.values())
    tokens = sum(len(reply.ids) for _, reply in calls)
    for request, reply in calls:
        logprobs = plain_logprobs(model, request.prompt_ids.tolist(), reply.ids.tolist(), TEMPERATURE)
        assert logprobs.tolist() == pytest.approx(reply.logprobs.tolist(), abs=5e-4)
        (-rows[request.conversation]["advantage"] * logprobs.sum() / tokens).backward()
    assert relative_error(gradient, take_gradient(model)) < 5e-4
    assert sum(sum(one["loss_mask"]) for row in rows.values() for one in sequences_of(row)) == tokens
    assert metrics(folder)[-1]["sampling/logprob_gap"] < 1e-4


@pytest.mark.parametrize(
    ("agent", "engine"),
    [
        (agents.tool_loop, "local"),
        (agents.on_agents_sdk, "local"),
        (agents.forks_and_summarises, "local"),
        pytest.param(agents.tool_loop, "vllm", marks=pytest.mark.slow),
        pytest.param(agents.on_agents_sdk, "vllm", marks=pytest.mark.slow),
    ],
)
def test_log_probs_and_gradient_equal_those_of_each_call_alone(
    thinking_model, tmp_path, calls, gradients, agent, engine
):
    rollout = {"engine": engine, "vllm": {"executable": CPU_VLLM}}
    run(thinking_model, tmp_path, agent, rollout=rollout, episodes={"max_turn_length": 4, "max_turns": 20})
    assert_equals_each_call_alone(thinking_model, tmp_path, calls, gradients[0])

    rows = rollouts(tmp_path)
    earlier = [message for row in rows for message in row["extras"]["messages"][:-1]]
    assert any("</think>" in message["content"] for message in earlier)
    if agent is agents.forks_and_summarises:
        assert {len(sequences_of(row)) for row in rows} == {3, 4}
    else:
        assert {len(sequences_of(row)) for row in rows} == {1}
        assert any(message["role"] == "tool" for message in earlier)


def test_an_agent_that_forks_equals_each_call_alone_through_vllm(served_model, server, tmp_path, calls, gradients):
    rollout = {"engine": "vllm", "vllm": {"urls": [server]}}
    run(served_model, tmp_path, agents.forks_and_summarises, rollout=rollout, episodes={"max_turn_length": 6})
    assert_equals_each_call_alone(served_model, tmp_path, calls, gradients[0])
    assert metrics(tmp_path)[-1]["episodes/branches"] == 3


def test_an_episode_goes_on_across_new_weights_within_the_staleness(served_model, server, tmp_path, monkeypatch):
    rollout = {"engine": "vllm", "vllm": {"urls": [server]}, "max_staleness": 1}
    first = threading.Lock()
    has_begun = threading.Event()
    update = Replicated.update
    monkeypatch.setattr(Replicated, "update", lambda layout: has_begun.wait(60) and update(layout))
    is_delivered = threading.Event()
    deliver = Fleet.update

    async def noting(fleet, version):
        await deliver(fleet, version)
        if version:
            is_delivered.set()

    monkeypatch.setattr(Fleet, "update", noting)

    def agent(prompt, base_url, api_key, model, answer):
        if answer == "late" and first.acquire(blocking=False):
            client = OpenAI(base_url=base_url, api_key=api_key)
            messages = [user(prompt), ask(client, [user(prompt)], max_tokens=3), user("Wait.")]
            has_begun.set()
            assert is_delivered.wait(60)
            ask(client, messages, max_tokens=3)
            return 1
        return agents.chats(prompt, base_url, api_key, model, answer)

    rows = [row | {"answer": "late" if number == 3 else "soon"} for number, row in enumerate(ROWS)]
    run(served_model, tmp_path, agent, rollout=rollout, max_steps=3, rows=rows, data={"shuffle_dataset": False})
    (late,) = [row for row in rollouts(tmp_path) if user("Wait.") in row["extras"]["messages"]]
    assert sorted(set(late["versions"])) == [0, 1]
    assert max(row["staleness/max"] for row in metrics(tmp_path)) == 1


def test_a_slow_agent_does_not_hold_up_the_others_turns(tiny_model, tmp_path):
    first = threading.Lock()
    finished = threading.Semaphore(0)

    def agent(prompt, base_url, api_key, model):
        if first.acquire(blocking=False):
            assert all(finished.acquire(timeout=50) for _ in range(7))
        reward = agents.chats(prompt, base_url, api_key, model, "")
        finished.release()
        return reward

    run(tiny_model, tmp_path, agent)
    assert [row["extras"]["end"] for row in rollouts(tmp_path)] == ["done"] * 8


def test_the_agent_gets_what_it_names_and_rewards_get_its_messages_and_number(tiny_model, tmp_path):
    given = []
    scored = []

    def agent(prompt, base_url, api_key, answer, level=3):
        given.append((prompt, answer, level, base_url, api_key))
        client = OpenAI(base_url=base_url, api_key=api_key)
        messages = [{"role": "system", "content": "Mine."}, user(prompt)]
        ask(client, [*messages, ask(client, messages, max_tokens=2), user("More.")], max_tokens=2)
        return int(answer)

    def reward(prompts, completions, env_reward, answer, **_):
        scored.extend(zip(prompts, completions, env_reward, answer, strict=True))
        return env_reward

    run(tiny_model, tmp_path, agent, reward)
    assert all({"prompt": prompt, "answer": answer} in ROWS and level == 3 for prompt, answer, level, *_ in given)
    assert len({url for *_, url, _ in given}) == len({key for *_, key in given}) == len(scored) == 8
    for prompt, completion, number, answer in scored:
        assert prompt == [{"role": "system", "content": "Mine."}, user(ROWS[int(answer)]["prompt"])]
        assert [message["role"] for message in completion] == ["assistant", "user", "assistant"]
        assert number == int(answer)
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not any(key.encode() in stored for *_, key in given)


def test_a_system_prompt_reaches_the_agent_in_messages_of_its_own_to_change(tiny_model, tmp_path):
    given = []

    def agent(**everything):
        given.append(deepcopy(everything))
        everything["prompt"].append(user("More."))
        ask(OpenAI(base_url=everything["base_url"], api_key=everything["api_key"]), everything["prompt"], max_tokens=2)
        return 1

    run(tiny_model, tmp_path, agent, rewards=None, data={"system_prompt": "Be brief."})
    assert {tuple(message["role"] for message in one["prompt"]) for one in given} == {("system", "user")}
    assert given[0].keys() == {"prompt", "answer", "base_url", "api_key", "model"}
    assert metrics(tmp_path)[-1]["rewards/episode_return/mean"] == 1


def test_an_agent_that_raises_is_a_missing_reward_and_its_first_traceback_is_shown(tiny_model, tmp_path, capsys):
    failures = threading.Semaphore(2)

    def agent(prompt, base_url, api_key, model):
        reward = agents.chats(prompt, base_url, api_key, model, "")
        return {}["no such door"] if failures.acquire(blocking=False) else reward

    run(tiny_model, tmp_path, agent)
    failed = [row for row in rollouts(tmp_path) if row["extras"]["end"] == "crash"]
    assert [(row["reward"], row["advantage"]) for row in failed] == [(None, None)] * 2
    assert capsys.readouterr().out.count("KeyError: 'no such door'") == 1
    with pytest.raises(RunError, match=r"(?s)The agent failed in 16 groups in a row.*ZeroDivisionError"):
        run(tiny_model, tmp_path / "always", lambda base_url, api_key: 1 / 0)


def test_a_missing_number_is_not_a_zero_beside_other_rewards(tiny_model, tmp_path):
    forgetful = threading.Semaphore(2)

    def agent(prompt, base_url, api_key, model):
        agents.chats(prompt, base_url, api_key, model, "")
        return None if forgetful.acquire(blocking=False) else -1

    run(tiny_model, tmp_path, agent, rewards=[RETURN, lambda completions, **_: [0.5] * len(completions)])
    assert sorted(str(row["reward"]) for row in rollouts(tmp_path)) == ["-0.5"] * 6 + ["None"] * 2


def test_a_named_agent_that_imports_a_user_of_signals_gets_a_main_thread(tiny_model, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import signal, httpx\n"
        "def play(prompt, base_url, api_key):\n"
        "    signal.signal(signal.SIGALRM, signal.SIG_DFL)\n"
        "    body = {'messages': [{'role': 'user', 'content': prompt}], 'max_tokens': 2}\n"
        "    httpx.post(f'{base_url}/chat/completions', json=body, headers={'Authorization': f'Bearer {api_key}'})\n"
        "    return 1\n"
    )
    run(tiny_model, tmp_path / "run", f"{tmp_path}/mine.py:play", episodes={"pool_size": 1})
    assert [row["reward"] for row in rollouts(tmp_path / "run")] == [1] * 8


def outcomes(folder):
    return [(row["step"], row["prompt_id"], row["completion_ids"], row["reward"]) for row in rollouts(folder)]


def test_a_resumed_run_writes_what_an_unbroken_one_does(tiny_model, tmp_path):
    run(tiny_model, tmp_path / "whole", CHATS, max_steps=2, optim={"learning_rate": 1e-4})
    for steps in (1, 2):
        run(tiny_model, tmp_path / "broken", CHATS, max_steps=steps, resume=True, optim={"learning_rate": 1e-4})
    assert outcomes(tmp_path / "whole") == outcomes(tmp_path / "broken")
    assert len({tuple(ids) for _, _, ids, _ in outcomes(tmp_path / "whole")}) == 16


def test_a_resume_notices_another_agent_from_python(tiny_model, tmp_path, capsys):
    def agent(prompt, base_url, api_key, model):
        return -agents.chats(prompt, base_url, api_key, model, "")

    run(tiny_model, tmp_path, agent)
    run(tiny_model, tmp_path, agent, max_steps=2, resume=True)
    assert "the code behind the agent" not in capsys.readouterr().out.lower()

    def agent(prompt, base_url, api_key, model):
        return agents.chats(prompt, base_url, api_key, model, "")

    run(tiny_model, tmp_path, agent, max_steps=3, resume=True)
    assert "the code behind the agent" in capsys.readouterr().out.lower()


def test_the_commands_train_and_evaluate_an_agent_by_the_number_that_it_returns(tiny_model, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    flags = ["--model", tiny_model, "--data.path", data, "--episodes.agent", CHATS, "--data.eval_size", "2"]
    small = ["--max_steps", "1", "--rollout.group_size", "2", "--rollout.prompts_per_step", "2", "--precision", "fp32"]
    assert main(["train", *flags, *small, "--output_dir", str(tmp_path / "run"), "--dry_run", "true"]) == 0
    assert main(["train", *flags, *small, "--output_dir", str(tmp_path / "run")]) == 0
    assert metrics(tmp_path / "run")[-1]["eval/episodes/turns"] == 3
    results("eval", tmp_path / "eval", model=str(tmp_path / "run/final"), data={"path": data}, baseline=tiny_model)
    for row in map(json.loads, (tmp_path / "eval/responses.jsonl").read_text().splitlines()):
        assert row["reward"] == sum(row["extras"]["messages"][-1]["content"].encode()) % 11


def test_an_evaluation_says_that_it_lacks_an_agent_which_was_given_from_python(tiny_model, tmp_path, capsys):
    run(tiny_model, tmp_path / "run", agents.chats)
    settings = {"data": {"path": write_rows(tmp_path / "rows.jsonl", ROWS)}, "rollout": {"max_completion_length": 2}}
    results("eval", tmp_path / "eval", model=str(tmp_path / "run/final"), **settings)
    assert "this evaluates single responses" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("agent", "settings", "message"),
    [
        (lambda prompt, api_key: 0, {}, "must take `base_url`"),
        (lambda base_url, api_key, level: 0, {}, "needs 'level', which"),
        (lambda prompt, /, base_url, api_key: 0, {}, "keywords"),
        (object(), {}, "must be a function"),
        (None, {"episodes": {"agent": "missing.py:play"}}, "episodes.agent: there is no file"),
        (agents.chats, {"episodes": {"tools": ["grpo.envs:calculator"]}}, "brings its own"),
        (agents.chats, {"episodes": {"max_context_length": 2000}}, "the model takes 1024"),
        (agents.chats, {"data": {"chat": False}}, "chat template"),
        (None, {"episodes": {"max_context_length": 100}}, "is for episodes.agent"),
    ],
)
def test_mistakes_are_named_before_the_weights_load(tiny_model, tmp_path, no_weights, agent, settings, message):
    with pytest.raises(UserError, match=message):
        make_trainer(tiny_model, tmp_path, RETURN, arguments={"agent": agent}, **settings)


def image_message(file):
    url = f"data:image/png;base64,{base64.b64encode(file).decode()}"
    return user([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "And this?"}])


@pytest.mark.parametrize(
    ("kind", "row_has_image", "engine"),
    [
        *product(["smolvlm", "qwen3_vl", "gemma3"], [False, True], ["local"]),
        pytest.param("smolvlm", False, "vllm", marks=pytest.mark.slow),
    ],
)
def test_images_that_an_agent_shows_reach_the_model_as_its_processor_has_them(
    tmp_path, calls, kind, row_has_image, engine
):
    folder = tiny_vision.save_vlm(tmp_path / "model", kind, **SHAPE if engine == "vllm" else {})
    files = [tiny_vision.picture(seed) for seed in range(3)]

    def agent(prompt, base_url, api_key):
        client = OpenAI(base_url=base_url, api_key=api_key)
        messages = prompt if row_has_image else [image_message(files[0])]
        with pytest.raises(openai.BadRequestError, match="An image cannot be used"):
            ask(client, [image_message(b"no picture")])
        reply = ask(client, messages, max_tokens=3)
        last = [ask(client, [*messages, reply, image_message(file)], max_tokens=3) for file in files[1:]]
        return sum(last[0].content.encode()) % 11

    rows = [row | ({"image": files[0]} if row_has_image else {}) for row in ROWS]
    run(
        folder,
        tmp_path / "run",
        agent,
        rows=rows,
        rollout={"temperature": 1, "engine": engine, "vllm": {"executable": CPU_VLLM}},
    )

    model, processor = tiny_vision.load_vlm(folder, attn_implementation="eager")
    checked = 0
    for request, reply in calls:
        shown = [image.data for image in request.images]
        assert shown in ([files[0]], files[:2], files[::2])
        if len(shown) == 2:  # the last turn is as the processor has it, but for the start of a text
            turn = tiny_vision.user_turn("And this?")
            alone = tiny_vision.plain_inputs(processor, turn, shown[1:])["input_ids"][0, 1:].tolist()
            assert request.prompt_ids[-len(alone) :].tolist() == alone
        ids = np.concatenate([request.prompt_ids, reply.ids])
        places = np.concatenate([image.places for image in request.images])
        if np.count_nonzero(ids == ids[places[0]]) > len(places):
            continue  # it wrote a placeholder, which plain transformers cannot read
        logprobs = tiny_vision.plain_sequence_logprobs(model, processor, ids, shown)[-len(reply.ids) :]
        assert logprobs.tolist() == pytest.approx(reply.logprobs.tolist(), abs=5e-4)
        checked += 1
    assert checked > 12
    assert metrics(tmp_path / "run")[-1]["sampling/logprob_gap"] < 1e-4


@pytest.mark.slow
def test_an_agent_on_ray_workers_gives_the_run_of_one_process(tiny_model, tmp_path):
    ray = cluster.connect(cpus=2)
    try:
        for name, workers in (("alone", 0), ("ray", 2)):
            options = {"max_steps": 2, "optim": {"learning_rate": 1e-4}, "data": {"eval_size": 2}}
            run(tiny_model, tmp_path / name, CHATS, rollout=on_workers(workers), **options)
    finally:
        ray.shutdown()
    assert outcomes(tmp_path / "ray") == outcomes(tmp_path / "alone")
    assert {row["extras"]["end"] for row in rollouts(tmp_path / "ray")} == {"done"}
