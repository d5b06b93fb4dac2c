"""`--from-command`: text becomes words (`shell`), words become flags (`line`), and flags options (`translate`)."""
