from lcm_toolkit.cli import main

main()
