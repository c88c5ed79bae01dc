"""Checks of crash recovery, resource use and convergence. See docs/long-runs.md."""
