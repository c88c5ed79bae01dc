"""3×3 and 5×5 convolutions on a CPU, by Winograd's algorithm.

A 6×6 tile of the input gives a 4×4 tile of a 3×3 convolution from 36 products per pair of
channels, where the direct algorithm needs 144 (Lavin and Gray, "Fast Algorithms for Convolutional
Neural Networks"). For 5×5 it gives a 2×2 tile, from 36 products against 100.

That is faster only if the transforms stay in registers and the tiles in cache, which XLA's loops
do not achieve. So `object_code` compiles the loops of `strips` and `steps` with Numba, `linking`
registers them with XLA, and `operations` calls them from JAX.
"""
