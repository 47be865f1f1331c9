"""Mixtures of experts: their products, the LoRA on them, and their routing."""
