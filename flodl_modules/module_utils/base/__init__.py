"""Files that we own, processes, findings and the records of a host's folder."""
