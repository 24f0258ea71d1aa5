"""Timing networks, ours and others', fairly, and measuring how far their results lie apart. Private."""
