"""A network as one object file and one C header."""
