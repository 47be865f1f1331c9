"""Rollout workers on Ray. Each actor hosts a `RolloutWorker`, with an engine, an agent and the rewards of its own."""
