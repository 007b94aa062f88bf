"""Writing LLVM IR, and turning it into machine code. llvmlite is used here and nowhere else."""
