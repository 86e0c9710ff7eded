"""One file for each dataset: its facts, its reader and its DataModule."""
