from prefetch.commands.app import main

main()
