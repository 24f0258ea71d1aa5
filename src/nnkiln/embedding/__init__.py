"""What the C libraries share: how one is built for this Python environment, and how it brings that Python up."""
