"""The torch executor, which runs any callable on any device. Autograd is its reverse sweep."""
