"""The graph, its operations, and the tools that read, write and check it."""
