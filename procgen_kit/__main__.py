from procgen_kit.cli.main import main

raise SystemExit(main())
