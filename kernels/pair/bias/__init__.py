"""From a pair tensor to attention's bias."""
