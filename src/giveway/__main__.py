from giveway.cli.main import main

raise SystemExit(main())
