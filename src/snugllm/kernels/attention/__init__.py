"""These are the attention kernels, with the rotary positions and the cache writes that come before them."""
