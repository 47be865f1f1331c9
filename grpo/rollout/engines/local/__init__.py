"""The built-in engine, which samples from the learner's own model."""
