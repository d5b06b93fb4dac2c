"""Running steps on the device, as the plan says."""
