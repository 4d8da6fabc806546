"""Two Slurm hosts on this machine, and what a Megatron job needs in order to run on them without a GPU."""
