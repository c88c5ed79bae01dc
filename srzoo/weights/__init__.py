"""Model cards, weights files, PyTorch conversion, and migrations of earlier stored formats."""
