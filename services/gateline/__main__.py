from gateline.cli import main

main()
