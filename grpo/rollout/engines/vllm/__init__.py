"""The engine that generates on stock `vllm serve` processes, which we start or the user does.

- `plan` decides whether vLLM runs and where, and `opening` builds the engine: a `Fleet` of servers.
- A `server` is a replica. It comes from one of the `hosts`, passes `inspection`, and is called through a `client`.
- `delivery_plan` chooses how weights reach it, and `sending` builds that: files or an adapter (`delivery`), or a piece
  at a time (`streaming`) through `shared_memory` or from GPU to GPU (`nccl`).
- The model's `architecture` shapes the plan. `adapters` decides whether an adapter goes as it is, or `merged`.
- `images` has the form in which a server takes them, and `extension` the code of ours that runs inside one.
"""
