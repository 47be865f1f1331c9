"""The checks of a sample's images and routing."""

import numpy as np
import PIL.Image
import pytest

from grpo.learner.samples import SampleLimits, checked_samples
from grpo.records import Image, Sample
from grpo.runtime.errors import UserError
from tests.rewards.test_images import FIRST

FILE = FIRST.data
IDS = [1, 9, 9, 2, 9, 9, 9]
MASK = [0, 0, 0, 0, 0, 1, 0]
LIMITS = SampleLimits(vocabulary=10, max_length=None, placeholder_id=9)


def test_images_and_routing_are_kept_and_an_image_stays_one_object():
    shared = Image(FILE, np.array([1, 2]))
    sample = Sample(IDS, MASK, images=[shared, Image(FILE, [4])], routing=[[[3, -1]]] * 6)
    (checked,) = checked_samples([sample], LIMITS)
    assert checked.images[0] is shared
    assert checked.images[1].places.tolist() == [4]
    assert checked.routing.dtype == np.int16 and checked.routing.tolist() == [[[3, -1]]] * 6


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"images": Image(FILE, [1])}, "images must be a list"),
        ({"images": [PIL.Image.new("RGB", (2, 2))]}, "image 0: it is a PIL.Image.Image, not a grpo.records.Image"),
        ({"images": [Image("cat.png", [1])]}, "bytes of a PNG or JPEG file"),
        ({"images": [Image(b"text", [1])]}, "bytes of a PNG or JPEG file"),
        ({"images": [Image(FILE, [])]}, "places must list"),
        ({"images": [Image(FILE, [False, True])]}, "places must list"),
        ({"images": [Image(FILE, [1, 7])]}, "from 1 to 7, and there are 7 ids"),
        ({"images": [Image(FILE, [-3])]}, "from -3"),
        ({"images": [Image(FILE, [6])]}, "at the last id"),
        ({"images": [Image(FILE, [2, 1])]}, "must rise"),
        ({"images": [Image(FILE, [1, 2]), Image(FILE, [2, 4])]}, "image 1: places must rise"),
        ({"images": [Image(FILE, [2, 3])]}, "has the id 2, and the model's placeholder is 9"),
        ({"images": [Image(FILE, [4, 5])]}, "loss_mask is on for its placeholders"),
        ({"routing": np.zeros((7, 1, 2), int)}, r"routing must be integers of shape \[6, "),
        ({"routing": np.zeros((6, 2), int)}, "routing must be"),
    ],
)
def test_what_is_wrong_is_named(fields, message):
    with pytest.raises(UserError, match=f"Sample 0: .*{message}"):
        checked_samples([Sample(IDS, MASK, **fields)], LIMITS)


def test_a_model_that_cannot_see_refuses_images():
    limits = SampleLimits(vocabulary=10, max_length=None, why_blind="it is a text model")
    with pytest.raises(UserError, match="cannot see: it is a text model"):
        checked_samples([Sample(IDS, MASK, images=[Image(FILE, [1])])], limits)
