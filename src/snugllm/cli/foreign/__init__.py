"""For `--from-command`, text becomes words (`shell`), words flags (`line`), and flags options (`translate`)."""
