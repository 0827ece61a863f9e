import sys

from nnode.cli import main

sys.exit(main())
