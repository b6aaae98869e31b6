"""`adaptnet tune`: successive halving of recipes over folds, then ensemble selection."""
