from ge_emu.cli import main

main()
