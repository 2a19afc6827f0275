"""What each operation takes, how that is checked, and the record that compiled code reads."""
