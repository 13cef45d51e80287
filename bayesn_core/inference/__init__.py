"""Ways to get from a batch of light curves to their posteriors."""
