"""A pytest plugin that runs SciPy's own tests on autosparse's arrays, with kernels for products of any size.

PYTHONPATH=tests pytest -p swap_in --pyargs scipy.sparse
"""

import sys

import scipy.sparse as sp
import scipy.sparse.linalg

import autosparse as asp
from autosparse.scipy import live_matrix, sparse_products

SWAPS = {"csr_array": (sp.csr_array, asp.csr_array), "csc_array": (sp.csc_array, asp.csc_array)}


def pytest_configure():
    """Swap them in. An import must not, since the search for doctests imports this file."""
    live_matrix.LEAST_WORK = live_matrix.LEAST_TOTAL_WORK = sparse_products.LEAST_WORK = 0
    live_matrix.QUIET_CALLS = live_matrix.CALLS_BEFORE_SNAPSHOT = 3
    for module_name, module in list(sys.modules.items()):
        for name, (theirs, ours) in SWAPS.items():
            if module_name.startswith(scipy.sparse.__name__) and vars(module).get(name) is theirs:
                setattr(module, name, ours)
