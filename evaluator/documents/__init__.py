"""Files that people type, read with their line numbers, and files that programs store."""
