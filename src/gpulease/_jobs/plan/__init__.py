"""Plans: the jobs of a list, an array or a sweep, and the parsing of shell text that they need."""
