"""Responses of several turns, which an environment or tools answer."""
