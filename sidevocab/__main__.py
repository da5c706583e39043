from sidevocab.cli import main

main()
