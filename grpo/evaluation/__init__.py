"""Measures policies and rewards."""
