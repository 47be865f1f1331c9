"""The rollout worker, with a scripted engine, and with an agent that grpo does not have."""

import asyncio
from contextlib import closing
from dataclasses import replace

import numpy as np

from grpo.records import Task
from grpo.rewards.config import ScoringConfig
from grpo.rewards.functions import resolve_rewards
from grpo.rewards.scorer import Scorer
from grpo.rollout.agents.interface import AgentResult, Failure
from grpo.rollout.agents.single_turn import SingleTurnAgent
from grpo.rollout.engines.interface import NOTHING, Generation, SamplingParams
from grpo.rollout.worker import RolloutWorker
from tests.tiny import make_tokenizer

TASK = Task(0, "Q", np.array([1, 2], np.int32), {})


class AbortingEngine:
    """Writes one token for each request, which is its seed plus its place, under a new version each time."""

    def __init__(self):
        self.requests = []

    async def generate(self, request):
        self.requests.append(request)
        place = len(request.generated)
        reason = "length" if place + 1 == request.sampling.max_tokens else "abort"
        ids = np.array([request.seed + place], np.int32)
        return Generation(ids, np.array([-place], np.float32), np.array([place], np.int32), reason)


def test_a_response_goes_on_after_each_abort_and_from_its_draft_and_needs_no_scorer():
    engine = AbortingEngine()
    drafts = [NOTHING, Generation(np.array([7], np.int32), np.zeros(1, np.float32), np.zeros(1, np.int32), "abort")]
    worker = RolloutWorker(engine, SingleTurnAgent(make_tokenizer()))
    trajectories = asyncio.run(worker.run(TASK, SamplingParams(3), [10, 20], drafts=drafts))
    assert [one.completion_ids.tolist() for one in trajectories] == [[10, 11, 12], [7, 21, 22]]
    assert [draft.ids.tolist() for draft in drafts] == [[10, 11, 12], [7, 21, 22]]
    assert [request.generated for request in engine.requests if request.seed == 20] == [(7,), (7, 21)]
    for trajectory in trajectories:
        assert trajectory.sequences[0].versions.tolist() == [0, 1, 2]
        assert (trajectory.finish_reason, trajectory.reward, trajectory.messages) == ("length", None, None)


class TwoContexts(SingleTurnAgent):
    """Answers twice, each time in a context of its own. With the seed 0 it fails."""

    async def run(self, attempt):
        first = (await super().run(attempt)).trajectory
        second = (await super().run(replace(attempt, seed=attempt.seed + 100))).trajectory
        messages = [{"role": "tool", "content": {attempt.seed}}]
        trajectory = replace(first, sequences=first.sequences + second.sequences, messages=messages)
        failure = None if attempt.seed else Failure("The program", "it broke")
        return AgentResult(trajectory, [("contexts", 2)], failure)


def test_another_agents_trajectories_of_several_sequences_are_scored_unless_they_failed(capsys):
    def total(completion_ids, completions, log_extra, **_):
        log_extra("messages", [type(one[0]["content"]).__name__ for one in completions])
        return [sum(ids) for ids in completion_ids]

    with closing(Scorer(resolve_rewards([total]), ScoringConfig())) as scorer:
        worker = RolloutWorker(AbortingEngine(), TwoContexts(make_tokenizer()), scorer)
        trajectories = asyncio.run(worker.run(replace(TASK, prompt=[]), SamplingParams(1), [1, 0, 2]))
    assert [one.reward for one in trajectories] == [1 + 101, None, 2 + 102]
    assert trajectories[1].scores == {"total": None}
    assert trajectories[0].extras == {"total/messages": "set"}
    assert not isinstance(trajectories[0].messages[0]["content"], set)
    assert worker.metrics.take_metrics() == {"contexts": 2, "rewards/total/failures": 0}
    assert "The program failed" in capsys.readouterr().out
