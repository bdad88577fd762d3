"""Turn any input into aligned row blocks, and give results their labels back."""
