import os
import random
import time
from itertools import count
from pathlib import Path

_RESETS = count()


class Toy:
    """Notes how it is used. A step sleeps for its action, or fails as that says."""

    CANNOT_BE_MADE, CANNOT_RESET, CANNOT_CLOSE = -1, -2, -3

    def __init__(self, scenario, seed):
        self.scenario, self.seed = scenario, seed
        self.resets, self.closes, self.misused, self._users = [], 0, False, 0
        self._fail_if(seed == self.CANNOT_BE_MADE)

    def reset(self, seed=None):
        self._fail_if(seed == self.CANNOT_RESET)
        self.misused |= bool(self._users or self.closes)
        self.resets.append(seed)
        return self.scenario, seed

    def step(self, action):
        self._fail_if(action == "raise")
        if action == "crash":
            os.kill(os.getpid(), 9)
        if action == "meet":  # returns only once another process is here too
            Path(self.scenario, str(os.getpid())).touch()
            while len(list(Path(self.scenario).iterdir())) < 2:
                pass
            return os.getpid()
        self._users += 1
        time.sleep(action)
        self.misused |= bool(self._users > 1 or self.closes)
        self._users -= 1
        return os.getpid()

    def close(self):
        self.misused |= bool(self._users)
        self.closes += 1
        self._fail_if(self.seed == self.CANNOT_CLOSE)

    def _fail_if(self, condition):
        if condition:
            raise ZeroDivisionError


class Chatter:
    """Never ends an episode."""

    def __init__(self, scenario, seed):
        pass

    def reset(self, seed=None):
        return "Hello"

    def step(self, reply):
        return "And?", sum(reply.encode()) % 7, False, {}

    def close(self):
        pass


class Echo:
    """Ends after two to four turns, by what the policy says. With the scenario as its fault, a third of them fail."""

    def __init__(self, scenario, seed):
        self.fault = scenario

    def reset(self, seed=None, answer=""):
        self.turn = 0
        if self.fault == "reset" and next(_RESETS) % 3 == 0:
            raise OSError("no connection")
        return f"{seed % 1000}{answer}"

    def step(self, reply):
        self.turn, code = self.turn + 1, sum(reply.encode())
        time.sleep(random.random() / 500)
        if code % 3 == 0 and self.turn == 2:
            if self.fault == "raise":
                raise OSError("no connection")
            if self.fault == "die":
                os.kill(os.getpid(), 9)
            if self.fault == "hang":
                time.sleep(600)
            if self.fault == "nan":
                return "", float("nan"), True, {}
        return f"got {code}", code % 7, self.turn >= 2 + code % 3, {}

    def close(self):
        pass
