"""Graph to graph: shapes and folded constants, tensor lists, and the rewriting for stock LiteRT. Private."""
