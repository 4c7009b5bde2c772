from sccnf.cli.main import main

raise SystemExit(main())
