"""Moving a prompt's cache between nodes, through NIXL."""
