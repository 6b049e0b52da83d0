modules += ['multipole/tree', 'multipole/passes']
