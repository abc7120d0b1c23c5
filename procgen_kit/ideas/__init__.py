"""Ideas: a change and its baseline, judged round by round until there is a verdict."""
