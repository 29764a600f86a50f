"""The operators as `torch.library` ops, with their gradients. It is imported when torch first needs them."""
