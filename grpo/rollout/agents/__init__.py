"""Agents, which talk to an engine to make trajectories: in a single turn, with an environment, or with tools.

To add one, implement `interface.Agent` in a file of its own, and choose it in `plan.AgentPlan.agent_factory`.
"""
