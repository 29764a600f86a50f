"""What a kernel is chosen for: signatures, workloads and the user's pins."""
