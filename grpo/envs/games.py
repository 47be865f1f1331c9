"""A small text game."""

import random
import re
from typing import Any

_COLOURS = ("red", "green", "blue", "yellow", "black", "white", "orange", "purple")
_DANGERS = ("a tiger", "a pit", "a fire", "a snake")


class Doors:
    """Rooms in a row. A sign in each says which of two doors hides a danger; the other leads on.

    The first door that a reply names is opened. Getting out gives 1, and anything else 0.
    """

    def __init__(self, scenario_path: str = "", seed: int = 0) -> None:
        self._seed = seed

    def reset(self, seed: int | None = None, rooms: int = 2) -> str:
        self._random = random.Random(self._seed if seed is None else seed)
        self._rooms_left = int(rooms)
        return self._enter_room()

    def step(self, reply: str) -> tuple[str, float, bool, dict[str, Any]]:
        named = re.search(rf"\b({self._safe}|{self._deadly})\b", reply.lower())
        if not named:
            return "Name one of the two colours.", 0.0, False, {}
        if named[0] == self._deadly:
            return "You lose.", 0.0, True, {}
        self._rooms_left -= 1
        if not self._rooms_left:
            return "You are free.", 1.0, True, {}
        return f"Next room. {self._enter_room()}", 0.0, False, {}

    def close(self) -> None:
        """It holds nothing."""

    def _enter_room(self) -> str:
        self._safe, self._deadly = self._random.sample(_COLOURS, 2)
        signs = [f"The {self._safe} door is safe.", f"The {self._deadly} door hides {self._random.choice(_DANGERS)}."]
        self._random.shuffle(signs)
        return f"{' '.join(signs)} Which door do you open?"
