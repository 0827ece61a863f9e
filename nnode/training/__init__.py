"""How weights are optimised. Nothing here asks which task or model it has."""
