"""Back ends: each turns a planned program into something that runs. Private."""
