from snugllm.cli.app import main

main()
