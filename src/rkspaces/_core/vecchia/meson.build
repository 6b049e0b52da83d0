modules += ['vecchia/blocks', 'vecchia/ordering']
