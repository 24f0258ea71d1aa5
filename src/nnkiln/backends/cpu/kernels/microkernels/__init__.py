"""The inner loops of a contraction. Each module is one way to sum a tile, with its costs and its weights' form."""
