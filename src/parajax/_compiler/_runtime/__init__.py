"""Running kernels: their threads, their calls from Python and from XLA, and their cache."""
