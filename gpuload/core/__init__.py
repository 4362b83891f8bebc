"""Images, errors, sizes and keyed randomness: what every other layer shares."""
