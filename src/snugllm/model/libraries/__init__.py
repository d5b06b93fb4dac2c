"""FlashInfer and cuDNN say here which attention they cover, what memory they need, and how they plan a step."""
