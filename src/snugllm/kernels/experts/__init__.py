"""These operations route tokens to experts, and run those on the GPU or on the CPU."""
