"""Number formats. `codec` and `pack` import no torch, so that packing a file takes little time and memory."""
