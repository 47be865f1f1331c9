"""Measures policies (`grpo eval`) and rewards (`grpo eval-reward`), and diagnoses a training run from its metrics."""
