"""Brain extraction with the weights of deepbet, without TorchScript."""
