"""The servers of prefill and decode nodes: leases, and the peers that hold them."""
