"""Program to program: each pass does one thing, and names no instruction set."""
