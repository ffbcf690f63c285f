"""Moving a command's inputs, outputs and log between its caller and its worker."""
