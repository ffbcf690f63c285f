from gpulease._cli.main import main

if __name__ == "__main__":
    main()
