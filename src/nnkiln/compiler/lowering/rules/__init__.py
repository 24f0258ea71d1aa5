"""The lowering rules, one module for each family of operators. Importing a module registers its rules."""
