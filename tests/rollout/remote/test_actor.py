"""The actor's own account of its progress, by which the trainer tells that it hangs."""

import asyncio

from grpo.rollout.remote.actor import RolloutActor


class Stuck:
    """An engine that takes a request and never writes a token."""

    async def generate(self, request):
        await asyncio.Event().wait()

    async def progress(self):
        return 0


def test_a_stuck_probe_shows_no_progress_and_an_idle_worker_does():
    async def has_progressed(actor):
        before = await actor.progress()
        await asyncio.sleep(0.01)
        return await actor.progress() != before

    async def idle_and_probed():
        actor = RolloutActor(setup=None)
        actor._agent = object()
        actor._make_worker(Stuck())
        idle = await has_progressed(actor)
        probe = asyncio.create_task(actor.sampler("generate", None))
        await asyncio.sleep(0)
        probed = await has_progressed(actor)
        probe.cancel()
        actor._folder.close()
        return idle, probed

    assert asyncio.run(idle_and_probed()) == (True, False)
