"""Scores texts with one configured reward, by the scorer that training uses."""

import asyncio
from contextlib import closing

from grpo.records import Task
from grpo.rewards.config import RewardConfig, ScoringConfig
from grpo.rewards.functions import resolve_rewards
from grpo.rewards.scorer import Scorer
from grpo.runtime.config import validate
from grpo.runtime.event_loop import BackgroundLoop
from tests.tiny import response_to


def score_texts(texts, prompt="Why?", columns=None, precision="fp32", **reward):
    """Returns the scored responses and the metrics. The reward is named `it`."""
    rewards = resolve_rewards([validate(RewardConfig, {"name": "it", **reward})], precision=precision)
    task = Task(0, prompt, None, columns or {})
    responses = [response_to(task, text=text) for text in texts]
    with closing(Scorer(rewards, ScoringConfig())) as scorer:
        scored = asyncio.run(scorer.score(task, responses, None))
    return scored, scorer.metrics.take_metrics()


def rewards_of(*args, **options):
    return [response.reward for response in score_texts(*args, **options)[0]]


def score_group(functions, texts, columns=None, **settings):
    """Returns the responses, scored as in training: on a loop of its own, for which this thread waits."""
    task = Task(0, "Why?", None, columns or {})
    responses = [response_to(task, text=text) for text in texts]
    with closing(Scorer(resolve_rewards(functions), ScoringConfig(**settings))) as scorer, BackgroundLoop() as loop:
        return loop.run(scorer.score(task, responses, None))
