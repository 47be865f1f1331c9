"""The built-in engine, which samples from the learner's own model.

A request passes through these modules, from the outside in:

- `engine`: the `Engine`, which turns asynchronous requests into steps on the learner's thread.
- `decoding`: the queue of requests, each a `request_state`. `distributed` has one such queue on each rank.
- `shared`: the decoder of the fast path. `plain` is the other one, for any model that `generate` can run.
- `batch`: continuous batching. A prompt enters through `prefill`, and leaves its keys in the `prefix_cache`.
- `steps`: one decoding step on the device, which is `attention` over the batch's `kv_cache`, and then `sampling`.
  A hybrid's other layers step through its `recurrent_states`.

`projections` and `graphs` make a step faster, and `checks` tries them at start-up.
"""
