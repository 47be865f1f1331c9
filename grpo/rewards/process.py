"""The program of a reward process. Rewards run on its main thread, where signal-based timeouts work."""

import asyncio
import pickle
import sys
from multiprocessing.connection import Connection

from grpo.rewards.calls import Caller
from grpo.rewards.service import CallOutcome
from grpo.rewards.text import as_json
from grpo.runtime.errors import brief


def serve(connection: Connection) -> None:
    """Receives the pickled rewards and replies with those that it could not load; then replies to each call."""
    callers: dict[str, Caller] = {}
    refused: dict[str, str] = {}
    for name, pickled in connection.recv().items():
        try:
            callers[name] = Caller(pickle.loads(pickled).imported())
        except Exception as error:
            refused[name] = brief(error)
    connection.send(refused)
    loop = asyncio.new_event_loop()  # one for every call: an API client stays bound to the loop it first saw
    while True:
        name, arguments = connection.recv()
        called = callers[name](pickle.loads(arguments))
        outcome = called if isinstance(called, CallOutcome) else loop.run_until_complete(called)
        outcome.extras = {column: list(map(as_json, values)) for column, values in outcome.extras.items()}
        sys.stdout.flush()
        connection.send(outcome)
