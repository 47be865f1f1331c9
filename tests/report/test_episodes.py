"""An agent's episodes in a report."""

from dataclasses import replace

from grpo.runtime.thumbnails import write_thumbnails
from grpo.trainer.logs import rollout_images, rollout_rows
from tests.branching import episode, group_of, sequence
from tests.report.pages import Page, write_run
from tests.report.test_pictures import flat_image, pictures_in


def asked(text, pictures=0):
    return [{"role": "user", "content": [*[{"type": "image"}] * pictures, {"type": "text", "text": text}]}]


def write_agent_run(folder):
    """A group whose episodes begin in different ways, and one whose episodes begin alike. Also returns the digests."""
    rows, drawn, screenshot = (flat_image(red) for red in (40, 120, 200))
    messages = [
        {"role": "assistant", "content": "Look."},
        {"role": "tool", "content": [{"type": "image"}, {"type": "text", "text": "a page"}]},
    ]
    branches = sequence([1, 2], [3, 4], images=(drawn,)), sequence([1, 2, 9], [5, 6, 7], images=(drawn, screenshot))
    forked = episode(*branches, prompt=asked("Drawn <b>", 1), messages=messages)
    plain = episode(sequence([1, 2], [3], images=(rows,)), prompt=asked("The row", 1), reward=0.0, text="Said.")
    groups = [
        replace(group_of(*episodes, group_id=number), prompt=asked("The row", 1), images=(rows,))
        for number, episodes in enumerate([(forked, plain), (forked, forked)])
    ]
    write_thumbnails(write_run(folder, responses=list(rollout_rows(groups, 1, 1000))), rollout_images(groups, 1000))
    return folder, [image.digest for image in (rows, drawn, screenshot)]


def test_an_episode_shows_its_own_prompt_its_pictures_and_the_tokens_of_all_its_branches(tmp_path):
    folder, (rows, drawn, screenshot) = write_agent_run(tmp_path / "run")
    page = Page(tmp_path / "page.html", folder)
    mixed, alike = page.collections()[0]["groups"]
    assert (mixed["prompt"], mixed["images"]) == ("user: [image] The row", [rows])
    forked, plain = mixed["responses"]
    assert forked["opening"] == {"prompt": "user: [image] Drawn <b>", "images": [drawn]}
    assert forked["text"] == "assistant: Look.\n\ntool: [image] a page"
    assert (forked["images"], forked["tokens"], forked["sequences"]) == ([screenshot], 5, 2)
    assert plain["opening"] == {"prompt": "user: [image] The row", "images": [rows]}
    assert (alike["prompt"], alike["images"]) == ("user: [image] Drawn <b>", [drawn])
    assert "opening" not in alike["responses"][0]
    assert pictures_in(page).keys() == {rows, drawn, screenshot}
