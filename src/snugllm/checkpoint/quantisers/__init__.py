"""Each file here reads the configs of some of the programs that quantise checkpoints."""
