"""A prompt's pages and states move between nodes through NIXL."""
