"""Attention by FlashInfer and cuDNN: what each covers, its workspaces, and its plan for each step."""
