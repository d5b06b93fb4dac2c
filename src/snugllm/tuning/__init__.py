"""`snug tune`: timing the tiles that fit, on the GPU at hand."""
