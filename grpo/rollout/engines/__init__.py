"""The engines that generate tokens: the built-in one, and vLLM servers."""
