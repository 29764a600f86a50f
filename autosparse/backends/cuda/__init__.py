"""The CUDA back end, in which a group of lanes in a warp works on a row, or on a piece of one."""
