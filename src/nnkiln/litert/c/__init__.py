"""libtensorflowlite_c.so."""
