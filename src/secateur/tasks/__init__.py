"""What a model predicts: which output matters, its labels, its loss and its metric."""
