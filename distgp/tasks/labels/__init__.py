"""What users say of their tasks: tables of labels, and the true shares of classes."""
