"""Network execution: tiling, devices, compilation and the compilation cache."""
