"""Windows: history that fits a budget and that the provider accepts. Nothing here does I/O."""
