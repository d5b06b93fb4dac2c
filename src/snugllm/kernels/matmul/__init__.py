"""Dense matrix multiplication, in every codec."""
