"""The disk cache, which keeps plain data under the digest of all that it was made from. Private."""

from nnkiln.cache.disk import DiskCache

__all__ = ["DiskCache"]
