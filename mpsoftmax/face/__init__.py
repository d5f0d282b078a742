"""Face recognition: data, trunks, training, verification and export."""
