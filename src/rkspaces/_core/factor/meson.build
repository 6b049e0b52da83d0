modules += ['factor/schur']
