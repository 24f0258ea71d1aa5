"""Users' own files, such as images, sounds and arrays, as a network's inputs. Private."""
