"""Image files, bicubic pairs and prepared data sets. Needs neither torch nor BasicSR."""
