"""These read what the requests of all the APIs share, and make jobs of it."""
