import sys

from tracemodel.command.main import main

if __name__ == "__main__":
    sys.exit(main())
