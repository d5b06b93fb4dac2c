"""Requests, the cache that holds their pages and states, and the choice of each step. Nothing here uses torch."""
