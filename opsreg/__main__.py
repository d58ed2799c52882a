from opsreg.cli import main

main()
