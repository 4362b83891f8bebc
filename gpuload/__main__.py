from gpuload.cli import main

main()
