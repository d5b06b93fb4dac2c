"""Moving KV pages between nodes, through NIXL."""
