"""The learner: takes samples and a loss, and updates a model. It knows no algorithm."""
