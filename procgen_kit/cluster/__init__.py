"""Start or join Ray, list its nodes, and judge an evaluation's runs on them."""
