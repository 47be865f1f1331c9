"""Attention over a token tree, in the form that is fastest on each device.

`interface` is what a form must do. `flex` is the form for CUDA, and `tiles` the one for any device, which runs
a kernel from `blocks` on each tile. `selection` chooses the keys of sparse attention.
"""
