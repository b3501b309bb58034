from kernelcache.cli import main

main()
