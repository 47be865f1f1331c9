"""Writes the rows of a verifiers task set, and plays them as an agent. verifiers.yaml trains on the rows."""

import argparse
import json
import os
from pathlib import Path
from uuid import uuid4

import verifiers.v1 as vf
import yaml

# By default verifiers gives the model a shell, in a hosted sandbox that it reaches through a tunnel.
ON_THIS_MACHINE = {"harness": {"id": "verifiers_harness"}, "runtime": {"type": "subprocess"}}


def load_environment(taskset: dict) -> vf.Env:
    roles = list(vf.resolve_env_config({"taskset": taskset}).agent_harnesses())
    if len(roles) != 1:
        raise ValueError(f"{taskset['id']} has the roles {', '.join(roles)}. An episode can train only one.")
    return vf.load_environment(vf.resolve_env_config({"taskset": taskset, roles[0]: ON_THIS_MACHINE}))


async def play(base_url: str, api_key: str, model: str, taskset: dict, task: dict) -> float:
    """Runs one rollout of the task, and returns the environment's reward."""
    env = load_environment(taskset)
    task_type = env.taskset.task_type()
    loaded = task_type(task_type.data_type().model_validate(task), env.config.taskset.task)
    variable = f"API_KEY_{uuid4().hex}"  # verifiers takes a key only from a variable, and episodes run side by side
    context = vf.ModelContext(model, vf.EvalClientConfig(base_url=base_url, api_key_var=variable))
    os.environ[variable] = api_key
    try:
        async with env.serving():
            return reward_of(await env.run_episode(loaded, context))
    finally:
        del os.environ[variable]


def reward_of(episode: vf.Episode) -> float:
    """Raises if the rollout failed or was not scored. verifiers gives such a one a number too, most often 0."""
    if not episode.ok:
        error = episode.last_error or next(trace.last_error for trace in episode.traces if not trace.ok)
        raise RuntimeError(f"{error.type}: {error.message}\n{error.traceback or ''}")
    if len(episode.traces) != 1:
        raise RuntimeError(f"The environment ran its agent {len(episode.traces)} times. An episode has one reward.")
    trace = episode.traces[0]
    if trace.is_timeout or not trace.rewards:
        raise RuntimeError(f"The rollout has no reward. It stopped with {trace.stop_condition}.")
    return trace.reward


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("taskset", help="the id of an installed task set")
    parser.add_argument("options", nargs="?", type=yaml.safe_load, default={}, help="such as '{num_tasks: 500}'")
    parser.add_argument("--size", type=int, default=2000, help="the most tasks to take")
    parser.add_argument("--output", type=Path, default="verifiers.jsonl")
    args = parser.parse_args()
    try:
        taskset = {"id": args.taskset, **args.options}
        tasks = load_environment(taskset).taskset.take(args.size)
    except (ImportError, TypeError, ValueError) as error:
        parser.error(str(error))
    rows = [
        {"prompt": task.data.prompt_text or task.key, "taskset": taskset, "task": task.data.model_dump(mode="json")}
        for task in tasks
    ]
    args.output.write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(f"Wrote {len(rows)} rows to {args.output}.")
