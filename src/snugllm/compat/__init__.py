"""Other engines' flags become Snug's options, whether they are given to Snug itself or found in a launch.

The flags make a `line`. Each meets its rule in a `table` (`settings`), and is mapped, named or refused (`translate`).
"""
