"""The candidates for each heavy operation, and their trial on the device."""
