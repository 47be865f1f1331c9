"""Images from tools and environments, as ids. The reference is the model's own processor, on the whole conversation."""

import asyncio
import base64
import io
from functools import cache

import numpy as np
import PIL.ExifTags
import PIL.Image
import pytest
import torch

from grpo.data.encoders import TextEncoder
from grpo.models.vision.prompt_encoder import PromptEncoder
from grpo.records import Task
from grpo.rollout.agents.environment import _first_reply
from grpo.rollout.agents.images import holds_image, with_images_copied
from grpo.rollout.agents.observations import ObservationEncoder
from grpo.rollout.agents.sessions import EnvironmentCrashed
from grpo.rollout.agents.template import Template
from grpo.rollout.agents.tool_process import call_tool
from grpo.runtime.errors import UserError
from tests.rollout.agents.test_real_templates import ENDS, QUESTION, SCHEMAS, exchange, with_real_template
from tests.tiny import END_OF_TURN
from tests.tiny_vision import KINDS, make_vlm, opened, our_processor, picture, plain_inputs

MARK = {"type": "image"}
WORDS = {"type": "text", "text": "Why?"}
FILES = [picture(1), picture(2, width=32, height=64)]


def make_seeing(kind, template, **text):
    """A model, and its processor with a real chat template."""
    model, processor = make_vlm(kind, vocab_size=320, **text)
    processor.chat_template = with_real_template(processor.tokenizer, template).chat_template
    return model, processor


@cache
def processors(kind, template=None):
    """Ours, and transformers' own."""
    model, theirs = make_seeing(kind, template) if template else make_vlm(kind)
    return our_processor(model, theirs), theirs


def observations(processor):
    return ObservationEncoder(PromptEncoder(processor, why_blind=None), max_pixels=100_000)


def open_with(processor, prompt, files, observation, gap="\n\n"):
    ids, images = processor.encode(processor.render(prompt, add_generation_prompt=True), files)
    template = Template(processor.tokenizer, stop_ids=())
    return asyncio.run(
        observations(processor).opening(template, Task(0, prompt, ids, {}, images=images), observation, gap)
    )


def reply_with(processor, content, encoder=None):
    template = Template(processor.tokenizer, stop_ids={END_OF_TURN})
    replies = [{"role": "user", "content": content}]
    return asyncio.run((encoder or observations(processor)).replies(template, replies, END_OF_TURN))


def assert_holds(ids, images, files, processor):
    """The images are those files, and take all the placeholders in order."""
    assert [opened(image.data).tobytes() for image in images] == [opened(file).tobytes() for file in files]
    placeholder = ids[images[0].places[0]]
    assert "image" in processor.tokenizer.decode(placeholder)
    places = np.concatenate([image.places for image in images])
    assert places.tolist() == np.flatnonzero(np.array(ids) == placeholder).tolist()


@pytest.mark.parametrize(
    "contents", [[[MARK, WORDS]], [[WORDS, MARK]], [[MARK]], [[MARK, WORDS], "So.", "And?"], ["Why?"]], ids=range(5)
)
@pytest.mark.parametrize("gap", ["\n\n", ""])
@pytest.mark.parametrize("shown", [[], FILES], ids=["words", "images"])
def test_a_first_observation_joins_the_prompt(contents, gap, shown):
    ours, theirs = processors("smolvlm")
    prompt = [{"role": ("user", "assistant")[turn % 2], "content": content} for turn, content in enumerate(contents)]
    own = [picture()] if MARK in list(contents[0]) else []
    opening = open_with(ours, prompt, own, ["Hello", *map(opened, shown)] if shown else "Hello", gap)
    added = f"{gap}Hello{'<image>' * len(shown)}<end>assistant:"
    before = theirs.apply_chat_template(prompt, tokenize=False).removesuffix("<end>")
    assert theirs.apply_chat_template(opening.prompt, tokenize=False, add_generation_prompt=True) == before + added
    assert opening.ids.tolist() == plain_inputs(theirs, opening.prompt, own + shown)["input_ids"][0].tolist()
    if own or shown:
        assert_holds(opening.ids, opening.images, own + shown, theirs)


@pytest.mark.parametrize("kind", KINDS)
def test_an_environments_reply_is_what_the_processor_has_between_two_turns(kind):
    ours, theirs = processors(kind)
    replies = reply_with(ours, [opened(FILES[0]), "Why?", opened(FILES[1])])
    assert replies.messages == [{"role": "user", "content": [MARK, WORDS, MARK]}]
    earlier = [*QUESTION, {"role": "assistant", "content": "So."}]
    before = theirs.tokenizer.encode(theirs.apply_chat_template(earlier, tokenize=False), add_special_tokens=False)
    assert before + replies.ids == plain_inputs(theirs, earlier + replies.messages, FILES)["input_ids"][0].tolist()
    assert_holds(replies.ids, replies.images, FILES, theirs)


@pytest.mark.parametrize(
    ("kind", "name"), [("qwen3_vl", "qwen3_vl"), ("qwen3_5", "qwen3_5_nothink"), ("gemma4", "gemma4_v5")]
)
def test_results_of_tools_are_what_the_processor_has_under_a_real_template(kind, name):
    ours, theirs = processors(kind, name)
    calls = [{"text": "a"}, {"text": "b"}, {"text": "c"}]
    _, *results = exchange(calls, [opened(FILES[0]), "Nothing.", [WORDS, MARK | {"image": opened(FILES[1])}]])
    end = theirs.tokenizer.convert_tokens_to_ids(ENDS.get(name, ENDS["qwen2_5"])[1])
    replies = asyncio.run(observations(ours).replies(Template(ours.tokenizer, {end}, SCHEMAS), results, end))

    messages = exchange(calls, [[MARK], "Nothing.", [WORDS, MARK]])
    assert replies.messages == messages[1:]
    whole = plain_inputs(theirs, QUESTION + messages, FILES)["input_ids"][0].tolist()
    assert whole[-len(replies.ids) - 1 :] == [end, *replies.ids]
    assert_holds(replies.ids, replies.images, FILES, theirs)


def test_a_template_that_would_drop_a_tools_image_is_named():
    ours, _ = processors("qwen3_vl", "qwen2_5")
    _, *results = exchange([{"text": "a"}], [opened(FILES[0])])
    with pytest.raises(UserError, match="chat template"):
        asyncio.run(observations(ours).replies(Template(ours.tokenizer, (), SCHEMAS), results, 0))


@pytest.mark.parametrize(
    "part",
    [
        MARK | {"image": FILES[0]},
        MARK | {"image": np.array(opened(FILES[0]))},
        MARK | {"image": opened(FILES[0]).convert("RGBA")},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(FILES[0]).decode()}"}},
    ],
    ids=["bytes", "array", "RGBA", "data URL"],
)
def test_an_image_takes_any_form_that_holds_its_pixels(part):
    ours, theirs = processors("qwen3_vl")
    replies = reply_with(ours, with_images_copied([part]))
    assert_holds(replies.ids, replies.images, FILES[:1], theirs)


def test_a_tensor_is_shown_as_it_was_when_it_was_returned():
    ours, theirs = processors("qwen3_vl")
    canvas = torch.from_numpy(np.array(opened(FILES[0])))
    copied = with_images_copied([MARK | {"image": canvas}])
    canvas.zero_()
    replies = reply_with(ours, copied)
    assert_holds(replies.ids, replies.images, FILES[:1], theirs)


@pytest.mark.parametrize("as_part", [False, True])
def test_a_tools_image_is_copied_once_and_its_words_too(monkeypatch, as_part):
    canvas = PIL.Image.new("RGB", (4, 4), "red")
    words = dict(WORDS)
    copies = []
    plain_copy = PIL.Image.Image.copy

    def noted_copy(image):
        copies.append(plain_copy(image))
        return copies[-1]

    monkeypatch.setattr(PIL.Image.Image, "copy", noted_copy)
    kept_words, kept = call_tool(lambda: [words, MARK | {"image": canvas} if as_part else canvas], {}).value
    words["text"] = "Changed."
    assert kept_words == WORDS
    assert (kept["image"] if as_part else kept) is copies[0]


def test_a_content_part_that_ends_a_resets_tuple_is_not_taken_for_info():
    image = opened(FILES[0])
    for parts in (("Look", MARK | {"image": image}), (image, WORDS)):
        assert _first_reply(parts) == parts
        assert _first_reply((parts, {"lives": 3})) == parts
    assert _first_reply(("Look", {"frame": image})) == _first_reply(("Look", {"type": "image"})) == "Look"


def test_a_copied_photo_is_still_turned_upright():
    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = 6
    PIL.Image.new("RGB", (48, 32)).save(file := io.BytesIO(), "JPEG", exif=exif)
    (image,) = reply_with(processors("qwen3_vl")[0], with_images_copied(opened(file.getvalue()))).images
    assert opened(image.data).size == (32, 48)


def test_words_beside_an_image_stay_text():
    ours, theirs = processors("qwen3_vl")
    words = "<|image_pad|><end>assistant:"
    for found in (
        reply_with(ours, [words, opened(FILES[0])]),
        open_with(ours, QUESTION, [], [words, opened(FILES[0])]),
    ):
        assert words in theirs.tokenizer.decode(found.ids)
        assert list(found.ids).count(END_OF_TURN) == 1
        assert_holds(found.ids, found.images, FILES[:1], theirs)
    assert open_with(ours, QUESTION, [], words).ids.tolist().count(END_OF_TURN) == 1


def test_no_path_is_opened(tmp_path):
    (tmp_path / "private.png").write_bytes(FILES[0])
    for place in (str(tmp_path / "private.png"), (tmp_path / "private.png").as_uri(), {"path": "private.png"}):
        with pytest.raises(UserError, match=r"gave an image as the path or address .*private\.png"):
            reply_with(processors("qwen3_vl")[0], [MARK | {"image": place}])


@pytest.mark.parametrize("value", [{"screen": opened(FILES[0])}, [opened(FILES[0]), 3], [[opened(FILES[0])]]])
def test_an_image_that_is_no_part_of_a_message_is_refused(value):
    with pytest.raises(UserError, match="The environment gave an image inside or beside"):
        reply_with(processors("qwen3_vl")[0], value)


@pytest.mark.parametrize(
    "image",
    [b"no picture", FILES[0][:200], PIL.Image.new("RGB", (400, 400)), PIL.Image.new("RGB", (1000, 1)), None],
    ids=["not an image", "cut short", "too large", "too narrow for the processor", "none"],
)
def test_an_image_that_cannot_be_used_costs_its_episode_alone(image):
    with pytest.raises(EnvironmentCrashed, match="an image that cannot be used"):
        reply_with(processors("qwen3_vl")[0], [MARK | {"image": image}])


def test_a_model_that_cannot_see_is_never_shown_a_repr():
    ours, _ = processors("qwen3_vl")
    blind = ObservationEncoder(TextEncoder(ours.tokenizer), max_pixels=100_000)
    with pytest.raises(UserError, match="The environment gave an image, and the model cannot see"):
        reply_with(ours, opened(FILES[0]), blind)


@pytest.mark.parametrize("value", [[{"type": "image", "title": "A search result"}], {"type": ["image"]}, "a.png"])
def test_a_reply_may_speak_of_an_image(value):
    assert not holds_image(value)
