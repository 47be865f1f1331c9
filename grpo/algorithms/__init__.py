"""Training algorithms, each a client of the learner."""
