"""Plain Python whose examples take different paths. `convert` rewrites it, and `eager` runs it."""
