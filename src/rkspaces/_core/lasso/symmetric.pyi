from ...records import Array

def add_strip_product(strip: Array, values: Array, out: Array) -> None: ...
def copy_submatrix(matrix: Array, indices: Array, out: Array) -> None: ...

add_strip = add_strip_product  # ALIAS
submatrix = copy_submatrix  # ALIAS
