"""Finding the maps in a whole program, and choosing those that pay."""
