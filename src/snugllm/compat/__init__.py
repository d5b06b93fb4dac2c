"""The arguments of vLLM's scripts and command lines that Snug lacks are accepted, translated or refused here."""
