"""These decide who may connect and send a request, before any route sees it."""
