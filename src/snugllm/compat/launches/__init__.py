"""`--from-command` looks for another engine's launch, and runs nothing.

A script (`shell`) or a Compose file (`compose`) gives commands, one of which starts an engine (`finding`).
"""
