"""What the doctor, bench and verify commands measure."""
