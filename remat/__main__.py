"""`python -m remat`."""

from remat.cli.main import main

raise SystemExit(main())
