"""What this process learns from its surroundings, and how it speaks to its user."""
