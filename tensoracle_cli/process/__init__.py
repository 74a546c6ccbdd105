"""What a running command needs: its progress, its time limit, its notes, and the guard on its outputs."""
