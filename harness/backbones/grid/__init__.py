"""Grid cell geometry: tensor layouts and receptive fields."""
