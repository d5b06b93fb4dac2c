"""The planner traces the program, chooses backends and tiles, and adds up memory, before any weight is read."""
