from giveway._cli.main import main

raise SystemExit(main())
