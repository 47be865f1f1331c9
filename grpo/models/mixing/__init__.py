"""The layers that mix tokens, run over a tree of them: attention, convolutions and recurrences.

The rest of a model treats each token alone, so it runs unchanged on a row of tokens from many sequences.

- `interface`: a `Mixing` says how one pass mixes its tokens, and the model's layers find it there.
- `recurrences`: each kind of layer that carries a state, on transformers' kernels.
- `layers` finds a model's own layers, which `hybrids` and `indexers` lead to the pass by `rebinding` what they call.
- `segments` cuts a tree into runs that start from their parent's state, and `tree` scans those.

Attention over a tree is in `models/attention/`, and the decoding forms are in `rollout/engines/local/`.
"""
