from turnfold.cli import main

main()
