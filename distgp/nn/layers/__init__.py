"""What an encoder is stacked from: message-passing layers, and batch normalisation."""
