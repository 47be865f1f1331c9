"""Turns a task into a scored, versioned group."""
