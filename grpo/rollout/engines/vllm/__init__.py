"""The engine that generates on stock `vllm serve` processes, which we start or the user does.

- `plan` decides whether vLLM runs and where, and `opening` builds the engine: a `Fleet` of servers.
- A `server` is a replica. It comes from one of the `hosts`, passes `inspection`, and is called through a `client`.
- Weights reach it as files (`delivery`) or from GPU to GPU (`nccl`).
"""
