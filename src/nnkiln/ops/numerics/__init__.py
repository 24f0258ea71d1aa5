"""The arithmetic whose every bit shows in a result: rescaling, fixed-point functions, tables and hashes."""
