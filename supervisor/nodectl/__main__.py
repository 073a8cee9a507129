from nodectl.cli import main

main()
