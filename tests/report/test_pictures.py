"""The pictures of the groups in a report."""

import base64
import io
import json
import re

import numpy as np
import PIL.Image

from grpo.records import Image
from grpo.report import pictures
from grpo.runtime.thumbnails import write_thumbnails
from tests.report.pages import Page, response, write_run

PROMPT = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Which?"}]}]


def flat_image(red):
    file = io.BytesIO()
    PIL.Image.new("RGB", (1024, 512), (red, 0, 0)).save(file, "PNG")
    return Image(file.getvalue(), np.array([1]))


def write_image_run(folder, reds):
    """A step for each shade, all with the same question. Returns the folder and the steps' digests."""
    images = [flat_image(red) for red in reds]
    rows = [response(step, PROMPT, f"at {step}", 1, images=[one.digest]) for step, one in enumerate(images, 1)]
    write_thumbnails(write_run(folder, responses=rows), images)
    return folder, [image.digest for image in images]


def pictures_in(page):
    return json.loads(re.search(r'id="pictures" type="application/json">(.*?)</script>', page.text)[1])


def test_each_picture_is_in_the_page_once_and_small(tmp_path):
    folder, digests = write_image_run(tmp_path / "run", [40, 200, 40])
    page = Page(tmp_path / "page.html", folder)
    groups = page.collections()[0]["groups"]
    assert [group["images"] for group in groups] == [[digest] for digest in digests]
    assert groups[0]["prompt"] == "user: [image] Which?"
    assert page.text.count("data:image/jpeg") == 2
    shown = PIL.Image.open(io.BytesIO(base64.b64decode(pictures_in(page)[digests[1]].partition(",")[2])))
    assert shown.size == (256, 128)
    assert abs(shown.getpixel((9, 9))[0] - 200) < 4


def test_where_not_all_fit_the_ends_and_the_middle_of_the_run_do(tmp_path, monkeypatch):
    folder, digests = write_image_run(tmp_path / "run", range(0, 100, 20))
    sizes = [len(digest + url) for digest, url in pictures_in(Page(tmp_path / "page.html", folder)).items()]
    monkeypatch.setattr(pictures, "_BYTES", 3 * max(sizes))
    assert pictures_in(Page(tmp_path / "page.html", folder)).keys() == set(digests[::2])


def test_only_a_thumbnail_is_ever_read(tmp_path):
    folder, digests = write_image_run(tmp_path / "run", [40, 200])
    thumbnails = folder / "thumbnails"
    (thumbnails / f"{digests[0]}.jpg").rename(tmp_path / "outside.jpg")
    (thumbnails / f"{digests[1]}.jpg").write_text("damaged")
    with (folder / "rollouts/step-000001.jsonl").open("a") as log:
        print(json.dumps(response(1, "Other", "a", 1, images=["../../outside", 7])), file=log)
    assert pictures_in(Page(tmp_path / "page.html", folder)) == {}
