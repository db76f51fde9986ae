from drawbar_cli import main

main()
