"""Writing LLVM IR in which each scalar of a row is a vector of lanes."""
