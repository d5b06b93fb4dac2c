"""The other packages exchange this frozen data. Nothing here imports torch."""
