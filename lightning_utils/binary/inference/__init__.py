"""Run fully binary layers by XNOR and popcount."""
