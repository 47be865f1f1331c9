"""Rewards on a Ray worker."""

import signal

import pytest

from tests.runs import rollouts, train


@pytest.mark.slow
@pytest.mark.parametrize("workers", [None, 0])
def test_a_function_from_python_gets_strings_and_may_use_signals(tiny_model, tmp_path, workers):
    def reward(prompts, completions):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
        except ValueError:
            return [0] * len(completions)
        return [len(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]

    rollout = {"engine": "local", "max_staleness": 0, "ray": {"workers": 1, "gpus": 0}}
    scoring = {"workers": workers}
    train(tiny_model, tmp_path, reward, [{"prompt": "Why?"}], rollout=rollout, scoring=scoring, max_steps=1)
    rows = rollouts(tmp_path)
    assert len(rows) == 8
    assert [row["reward"] for row in rows] == [len("Why?" + row["completion"]) for row in rows]
