"""Native code for CPU stages. `build` needs only the standard library, as the control node runs it."""
