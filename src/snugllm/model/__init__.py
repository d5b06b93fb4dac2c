"""The model is what a step computes on the device. The planner traces it and the engine runs it."""
