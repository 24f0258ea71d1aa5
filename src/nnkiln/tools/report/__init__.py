"""A profile as a file: a Chrome trace, or a page for a browser. Private."""
