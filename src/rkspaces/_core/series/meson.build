modules += ['series/sweeps', 'series/cells', 'series/chain']
