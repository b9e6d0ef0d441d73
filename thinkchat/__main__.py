from thinkchat.cli.main import main

main()
