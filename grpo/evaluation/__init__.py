"""Measures policies."""
