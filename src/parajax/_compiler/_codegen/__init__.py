"""What rules are written with: tensors, indices, memory, and loops with lanes."""
