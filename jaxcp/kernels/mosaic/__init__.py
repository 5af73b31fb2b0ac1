"""Flash attention for Hopper, through Pallas's Mosaic GPU lowering."""
