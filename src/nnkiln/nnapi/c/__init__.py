"""libneuralnetworks.so: its header, its start-up in C, and its functions in Python. Private."""
