"""The cluster as a whole, from one run to the next: who may change it, and which hosts it has had."""
