"""Generation on stock `vllm serve` processes, ours or the user's."""
