"""Attention over a token tree, in the form that is fastest on each device."""
