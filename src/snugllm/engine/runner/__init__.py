"""This package runs steps on the device, as the plan says."""
