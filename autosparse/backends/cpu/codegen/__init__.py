"""The CPU's code generator: the loop nests of each kind of formula."""
