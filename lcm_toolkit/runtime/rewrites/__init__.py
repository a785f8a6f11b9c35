"""Faster forms of the blocks of U-Nets and VAEs, which a family opts into."""
