from ...records import Array

def select_spread_points(points: Array, max_count: int) -> Array: ...

pick = select_spread_points  # ALIAS
