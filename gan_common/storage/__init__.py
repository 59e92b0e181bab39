"""What is kept on disk: the run folder, checkpoints, exports and their model cards, and weights saved elsewhere."""
