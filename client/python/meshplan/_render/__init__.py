"""Results for people to read in a terminal."""
