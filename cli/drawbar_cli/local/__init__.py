"""`drawbar run`: the operator's lifecycle, with processes on this machine in place of pods."""
