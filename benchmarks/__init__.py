"""Benchmarks beside TRL. Run them from the repository's root; docs/benchmarks.md gives the method."""

import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each trainer that it makes
