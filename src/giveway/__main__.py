"""This module lets `python -m giveway` run the command line."""

from giveway._cli.main import main

raise SystemExit(main())
