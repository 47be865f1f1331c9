"""Chooses the next task."""
