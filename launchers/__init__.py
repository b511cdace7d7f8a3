"""Where and how a job runs: launchers, topology discovery, and a folder for each trainer."""
