"""What each kind of reward gets of a prompt with images."""

import base64
import io
import json
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import PIL.Image
import pytest

from grpo.records import Image, Task
from grpo.rewards import episode_return, format_check, math_answer
from grpo.rewards.config import RewardConfig, ScoringConfig
from grpo.rewards.functions import resolve_rewards
from grpo.rewards.scorer import Scorer
from grpo.runtime.config import validate
from grpo.runtime.errors import UserError
from grpo.runtime.event_loop import BackgroundLoop
from tests.rewards.test_judge import completion, faulty_judge
from tests.tiny import plain_chat_score, response_to, save_classifier


def flat_image(red, file_format="PNG"):
    file = io.BytesIO()
    PIL.Image.new("RGB", (6, 4), (red, 0, 0)).save(file, file_format)
    return Image(file.getvalue(), np.array([1]))


FIRST = flat_image(10)
SECOND = flat_image(200)
PROMPT = [{"role": "user", "content": [{"type": "image"}, {"type": "image"}, {"type": "text", "text": "Why?"}]}]
COLUMNS = {"image": FIRST.digest, "images": [FIRST.digest, SECOND.digest], "base": "python:3", "answer": "7"}
TASK = Task(0, PROMPT, None, COLUMNS, images=(FIRST, SECOND))


def score(reward, texts=("7", "8"), task=TASK, **settings):
    return score_responses(reward, [response_to(task, text=text) for text in texts], task, **settings)


def score_responses(reward, responses, task=TASK, **settings):
    given = reward if callable(reward) else validate(RewardConfig, reward)
    rewards = resolve_rewards([given], precision="fp32")
    with closing(Scorer(rewards, ScoringConfig(**settings))) as scorer, BackgroundLoop() as loop:
        return loop.run(scorer.score(task, responses, None))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_function_gets_pil_images_of_its_own_in_the_columns_and_the_prompt(workers):
    def look(prompts, image, images, base, log_extra, **_):
        seen = []
        for prompt, one, several, name in zip(prompts, image, images, base, strict=True):
            pictures = [one, *several, *(part["image"] for part in prompt[0]["content"][:2])]
            seen.append([name, *(picture.getpixel((0, 0))[0] for picture in pictures)])
            one.putpixel((0, 0), (99, 0, 0))
        log_extra("seen", seen)
        return [0.0] * len(seen)

    scored = score(look, workers=workers)
    assert [response.extras["seen"] for response in scored] == [["python:3", 10, 10, 200, 10, 200]] * 2
    assert PROMPT[0]["content"][0] == {"type": "image"}


def test_a_built_in_reward_reads_the_text():
    assert [response.reward for response in score(math_answer, workers=0)] == [1, 0]


def test_a_judge_is_sent_the_images_in_order_unless_it_is_to_ignore_them():
    jpeg = flat_image(200, "JPEG")
    task = replace(TASK, images=(FIRST, jpeg))
    with faulty_judge(lambda *_: (200, completion('{"score": 5}'))) as (judge, seen):
        assert score({"judge": judge | {"columns": ["image"]}}, ["7"], task)[0].reward == 0.5
        shown = seen[-1]["messages"]
        score({"judge": judge | {"ignore_images": True}}, ["7"], task)
        hidden = seen[-1]["messages"]
    text, *images = shown[1]["content"]
    assert [part["image_url"]["url"] for part in images] == [
        f"data:image/png;base64,{base64.b64encode(FIRST.data).decode()}",
        f"data:image/jpeg;base64,{base64.b64encode(jpeg.data).decode()}",
    ]
    assert json.loads(text["text"])["reference"] == {"image": "[image]"}
    assert "not shown" in hidden[0]["content"] and "not shown" not in shown[0]["content"]
    assert "base64" not in json.dumps(hidden)


def test_a_judge_that_refuses_images_gives_no_score_and_advice():
    with faulty_judge(lambda *_: (400, "not a multimodal model")) as (judge, _):
        (response,) = score({"judge": judge}, ["7"])
    assert response.reward is None
    assert "ignore_images" in response.extras["judge/reason"]


def test_a_reward_model_scores_the_text_alone_only_if_it_is_asked_to(tmp_path):
    plain = save_classifier(tmp_path)
    with pytest.raises(UserError, match=r"reads only text.*ignore_images"):
        score({"classifier": {"model": str(tmp_path)}})
    (response,) = score({"classifier": {"model": str(tmp_path), "ignore_images": True}}, ["7"])
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "7"}]
    assert response.reward == pytest.approx(plain_chat_score(*plain, chat), abs=2e-5)


def own_episodes():
    """Two episodes with one answer, whose prompts and images are not the row's. A later image has no pixels."""
    prompt = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "And here?"}]}]
    messages = [
        {"role": "assistant", "content": None},
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Look."}]},
        {"role": "assistant", "content": [{"type": "text", "text": "7"}]},
    ]
    return [
        response_to(Task(0, prompt, None, {}, images=images), messages=messages, extras={"env_reward": reward})
        for images, reward in [((flat_image(30), FIRST), None), ((flat_image(40),), 0.5)]
    ]


def test_each_episode_has_its_own_prompt_and_images_and_the_columns_have_the_rows():
    def look(prompts, image, **_):
        own = [prompt[0]["content"][0]["image"].getpixel((0, 0))[0] for prompt in prompts]
        return [1000 * red + row.getpixel((0, 0))[0] for red, row in zip(own, image, strict=True)]

    assert [one.reward for one in score_responses(look, own_episodes())] == [30_010, 40_010]
    assert [one.reward for one in score_responses(episode_return, own_episodes())] == [None, 0.5]
    assert [one.reward for one in score_responses(partial(format_check, pattern="7"), own_episodes())] == [1, 1]


def test_a_judge_grades_one_answer_again_under_another_prompt():
    with faulty_judge(lambda *_: (200, completion('{"score": 5}'))) as (judge, seen):
        assert [one.reward for one in score_responses({"judge": judge}, own_episodes())] == [0.5, 0.5]
    shown = {request["messages"][1]["content"][1]["image_url"]["url"].partition(",")[2] for request in seen[-2:]}
    assert shown == {base64.b64encode(flat_image(red).data).decode() for red in (30, 40)}
