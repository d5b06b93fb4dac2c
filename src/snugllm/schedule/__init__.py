"""Requests, KV pages, the prefix cache and the scheduler. No torch."""
