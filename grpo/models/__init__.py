"""A Hugging Face model as a policy: loading, packing, shared-prefix attention and log-probs."""
