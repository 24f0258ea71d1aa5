"""Where buffers lie, and which of them share room."""
