"""Process-wide settings: precision, threads and the compilation cache."""
