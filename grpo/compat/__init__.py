"""Reads the settings of TRL's GRPO trainer and scripts."""
