"""The operators, one module for each family. Importing a module registers its operators."""
