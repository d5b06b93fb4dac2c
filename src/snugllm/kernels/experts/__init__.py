"""Routing tokens to experts, and running those on the GPU or on the CPU."""
