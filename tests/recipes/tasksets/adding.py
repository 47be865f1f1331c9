"""A verifiers environment of several turns: say numbers until their total reaches the target.

It appends verifiers' own account of each rollout to the file `log`.
"""

import asyncio
import json
import re
from contextlib import suppress
from itertools import count
from pathlib import Path

import verifiers.v1 as vf
from verifiers.v1.task import TaskTimeout

__all__ = ["AddingEnv", "AddingTaskset"]

FAULTS = [None, None, None, None, "game", "reward", "slow reward"]


def next_fault(log, target):
    """A task's rollouts take the faults in turn. They run in several processes, so each claims a place by a file."""
    for place in count():
        with suppress(FileExistsError):
            log.with_name(f"rollout-{target}-{place}").touch(exist_ok=False)
            return FAULTS[place % len(FAULTS)]


class AddingConfig(vf.TasksetConfig):
    log: Path = Path("log.jsonl")
    faulty: bool = False


class AddingData(vf.TaskData):
    target: int


class AddingTask(vf.Task[AddingData]):
    @vf.reward(weight=-0.125)
    async def turns(self, trace: vf.Trace) -> float:
        if trace.info["fault"] == "reward":
            raise ValueError("the reward broke")
        if trace.info["fault"] == "slow reward":
            await asyncio.Event().wait()
        return trace.num_turns


class AddingTaskset(vf.Taskset[AddingTask, AddingConfig]):
    INFINITE = True

    def load(self):
        for target in count(3):
            prompt = f"Say numbers, one a turn, that add up to {target}."
            yield AddingTask(AddingData(prompt=prompt, system_prompt="Be brief.", target=target), self.config.task)


class AddingEnvConfig(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()


class AddingEnv(vf.Env[AddingEnvConfig]):
    async def run(self, task, agents):
        taskset = self.config.taskset
        fault = next_fault(taskset.log, task.data.target) if taskset.faulty else None
        if fault == "slow reward":
            task = task.with_data(timeout=TaskTimeout(scoring=0.01))
        total = 0
        async with agents.player.interaction(task) as interaction:
            interaction.trace.info["fault"] = fault
            segment = await interaction.turn()
            while not segment.terminated:
                total += sum(map(int, re.findall(r"\d+", segment.last_reply)[:1]))
                if total >= task.data.target:
                    break
                segment = await interaction.turn(f"The total is {total}.")
            if fault == "game":
                raise ValueError("the game broke")
        interaction.trace.record_reward("hit", total == task.data.target, weight=2.0)

    async def run_episode(self, task, ctx):
        episode = await super().run_episode(task, ctx)
        (trace,) = episode.traces
        messages = [{"role": one.role, "content": one.content} for one in trace.branches[-1].messages]
        record = {"target": task.data.target, "reward": trace.reward, "messages": messages, **trace.info}
        with self.config.taskset.log.open("a") as log:
            print(json.dumps(record), file=log)
        return episode
