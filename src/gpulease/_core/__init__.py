"""Requests, GPUs, leases and the ledger. Events in, decisions out: no I/O and no clock."""
