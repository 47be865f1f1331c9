"""The command `grpo coverage`, which tries a tiny model of every causal-LM type in the installed transformers.

- `sweep`: the loop over the types, and what it prints. `page` writes the results as the manual's table.
- `shrinking`: a tiny config, from a type's default one and its `overrides`. `checkpoints` makes a model of it.
- `comparison`: that model in the learner's and the local engine's hands, against its own forward pass.
"""
