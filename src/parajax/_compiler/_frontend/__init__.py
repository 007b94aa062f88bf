"""From a JAX function to the graph. MLIR is used here and nowhere else."""
