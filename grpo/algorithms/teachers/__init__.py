"""On-policy distillation's teachers: a model in the trainer's processes, or a vLLM server."""
