"""meshplan's own operators, and the names by which users refer to any operator."""
