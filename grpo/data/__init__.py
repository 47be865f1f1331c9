"""Reads prompts and turns them into tasks."""
