"""Users' own files, such as images, arrays and labels, to a network's inputs and from its outputs. Private."""
