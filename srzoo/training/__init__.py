"""Training: recipes, patch sampling, the compiled training step and the loop around it."""
