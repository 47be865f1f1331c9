"""Agents, which talk to an engine to make trajectories: in a single turn, with an environment, with tools, or as a
user's own program does, through the `endpoint`.

To add one, implement `interface.Agent` in a file of its own, subclass `plan.AgentPlan` to make it, and choose that in
`choice.plan_agent`.
"""
