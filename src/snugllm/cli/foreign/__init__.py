"""`--from-command` turns another engine's launch into Snug's options.

A script (`shell`) or a Compose file (`compose`) gives commands, one of which starts an engine (`launches`). Its words
become flags (`line`), which meet their rules (`settings`) and become options (`translate`).
"""
