"""Each constrained request is followed through its grammar, on threads that the engine never has to wait for."""
