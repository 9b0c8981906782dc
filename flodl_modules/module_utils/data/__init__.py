"""The data path: verified, or mounted from `data_source` and kept mounted."""
