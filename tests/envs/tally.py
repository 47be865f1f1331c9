"""Environments in TRL's form, and a reward that reads them."""

import sqlite3


class Tally:
    """Keeps a sum in a database, which neither pickles nor works on another thread."""

    def __init__(self):
        self._database = sqlite3.connect(":memory:")
        self._database.execute("create table steps (step)")
        self.resets = 0

    def reset(self, start=0, **row):
        self._database.execute("delete from steps")
        self._database.execute("insert into steps values (?)", [start])
        self.resets += 1
        self.row = row
        return f" Start at {start}."

    def add(self, step: int = 3) -> dict:
        """Adds to the sum.

        Args:
            step: How much.
        """
        self._database.execute("insert into steps values (?)", [step])
        return {"sum": self.total, "full": None}

    async def greet(self) -> str:
        """Greets."""
        return "Hello."

    def get_reward(self):
        return self.total / 2

    @property
    def total(self):
        return self._database.execute("select sum(step) from steps").fetchone()[0]


class Silent:
    """Has another tool, no first words and no reward."""

    total = -1

    def reset(self, **row):
        self.row = row

    def add(self, step: int = 3) -> None:
        """Does nothing.

        Args:
            step: Ignored.
        """


def totals(completions, **kwargs):
    return [environment.total for environment in kwargs["environments"]]
