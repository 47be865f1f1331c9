"""Attention over a token tree, in the form that is fastest on each device.

`interface` is how a model's layers call it. `flex` is the form for CUDA, and `tiles` the one for any device, which runs
a kernel from `blocks` on each tile.
"""
