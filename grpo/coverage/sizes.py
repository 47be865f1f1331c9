"""The sizes of the tiny models."""

VOCABULARY = 1024
HIDDEN = 64
HEADS = 4
HEAD = 16
CONTEXT = 128  # longer than any one sequence, and shorter than the tree of them
# As in a real model, a window is longer than the shortest start-up probe, which misses one that it does not know of.
WINDOW = 64
