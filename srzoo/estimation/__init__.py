"""Properties of a scan that are inferred from its header and voxels, in NumPy on the host."""
