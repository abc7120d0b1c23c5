"""Start or join Ray, list its nodes, and judge games on them."""
