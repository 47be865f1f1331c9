import asyncio
import signal
import threading

import pytest

from grpo.runtime.event_loop import BackgroundLoop
from grpo.runtime.interrupts import Interrupted, Interrupts


def test_a_signal_that_another_thread_takes_still_ends_the_wait():
    finished = []

    async def signal_this_thread():
        await asyncio.sleep(0.1)  # until the main thread waits
        signal.pthread_kill(threading.get_ident(), signal.SIGTERM)
        await asyncio.sleep(30)
        finished.append(True)

    interrupts = Interrupts()
    with BackgroundLoop() as loop, pytest.raises(Interrupted), interrupts.caught(), interrupts.allowed():
        loop.run(signal_this_thread())
    assert not finished
