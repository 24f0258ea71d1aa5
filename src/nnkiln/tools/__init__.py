"""The work behind the commands. Private."""
