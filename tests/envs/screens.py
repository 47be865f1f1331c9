"""Environments and a tool that show pictures. Each comes after words that name it, as in "Frame 3."."""

from tests.tiny_vision import opened, picture


def frame_file(number):
    """Frames differ in shape too."""
    return picture(number, width=32 + 16 * (number % 2))


def frame(number):
    return [f"Frame {number}.", opened(frame_file(number))]


class Screen:
    """A text environment whose next frame depends on the policy's words."""

    def __init__(self, scenario, seed):
        pass

    def reset(self, seed=None):
        return frame(seed % 5)

    def step(self, words):
        total = sum(words.encode())
        return frame(total % 5), total % 7, False, {}

    def close(self):
        pass


class Camera:
    """An environment in TRL's form, with TRL's content parts."""

    def reset(self, **_):
        self.number = 0
        return self.snap()

    def snap(self) -> list:
        """Takes a picture."""
        self.number += 1
        words, image = frame(self.number)
        return [{"type": "text", "text": words}, {"type": "image", "image": image}]


def snap() -> list:
    """Takes a picture."""
    return frame(7)


def snap_half() -> list:
    """Takes a picture, whose file is cut short."""
    return ["Frame 7.", opened(frame_file(7)[:200])]
