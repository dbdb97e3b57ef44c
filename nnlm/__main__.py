from nnlm.cli.main import main

main()
