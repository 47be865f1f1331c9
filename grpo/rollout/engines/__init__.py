"""The engines that generate tokens: the built-in one in `local`, and vLLM servers in `vllm`.

Start with `interface`, which says what an engine must do and how to add one. An engine in other processes is a `fleet`
of `replica`s: the `router` gives them requests, a `delivery` gives them weights, and the `probe` checks those.
"""
