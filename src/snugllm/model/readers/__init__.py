"""These functions read the config fields that several families share."""
