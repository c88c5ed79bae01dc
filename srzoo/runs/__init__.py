"""A run's directory and processes: manifest, checkpoints, logs, signals and multi-host support."""
