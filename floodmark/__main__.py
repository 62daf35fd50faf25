from engine._cli import main

main()
