"""The work of operations and of whole kernels, and the choice of lanes."""
