from nnkiln.cli import main

main()
