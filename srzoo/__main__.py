import sys

from srzoo.cli.main import main

sys.exit(main())
