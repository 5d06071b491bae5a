"""These commands submit jobs, look at them and change them."""
