"""The `report` command's figures, tables and HTML page, made from stored results."""
