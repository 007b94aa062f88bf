"""Questions about a traced program."""
