"""Code for programs that run without Python: one object file or one C file, and one arena of a known size."""
