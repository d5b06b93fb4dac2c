"""This package reads llama.cpp's GGUF files in place, and presents each as the checkpoint that it was made from."""
