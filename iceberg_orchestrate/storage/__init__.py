"""Files: where they are, how to reach them, and the formats inside them."""
