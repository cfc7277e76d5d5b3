import sys

from meshplan._cli.main import main

sys.exit(main())
