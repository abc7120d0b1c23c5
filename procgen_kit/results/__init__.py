"""The one reader of stored results, which `score`, `compare` and `report` share."""
