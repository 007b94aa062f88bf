"""Math functions as vector code."""
