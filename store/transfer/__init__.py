"""Import and export: archives, histories, and the logs and exports of other tools."""
