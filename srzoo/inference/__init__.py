"""From a scan to its reconstruction, in-plane and through-plane."""
