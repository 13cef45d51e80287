"""What supernovae share: a population's dust and scatter, and the trained model itself."""
