"""From text to a typed tree with source spans."""
