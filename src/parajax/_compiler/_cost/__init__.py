"""What operations and whole programs cost, and the choice of lanes."""
