"""What every algorithm needs: records, config, run folders, checkpoints, tracking and processes."""
