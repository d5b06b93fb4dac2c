"""The scheduler chooses each step, and its cache holds the requests' pages and states. Nothing here uses torch."""
