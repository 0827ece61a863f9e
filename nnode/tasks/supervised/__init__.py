"""What regression and classification share: rows of inputs, each with its targets."""
