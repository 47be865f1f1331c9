"""The plain path: log-probs from a model's own forward pass, for the models that the fast path cannot serve."""
