"""The instruction sets, one file each behind the interface of `base`."""
