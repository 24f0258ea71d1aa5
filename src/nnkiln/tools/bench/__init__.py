"""Timing networks, ours and others', fairly. Private."""
