"""This package reads a model's files, from a folder or from the Hugging Face Hub. It does not import torch."""
