import os
import time
from pathlib import Path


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
