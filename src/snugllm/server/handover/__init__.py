"""The servers of prefill and decode nodes hand prompts over under leases."""
