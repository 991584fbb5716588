from cryorient.cli import main

main()
