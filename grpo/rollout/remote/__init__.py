"""Rollout workers on Ray, each with an engine and the rewards."""
