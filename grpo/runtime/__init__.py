"""What every algorithm needs: a run's life and folder, config, checkpoints, tracking, processes, ranks and Ray."""
