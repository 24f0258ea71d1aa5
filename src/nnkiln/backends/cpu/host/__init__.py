"""What runs generated code in this process: the loader, the threads and their interruption."""
