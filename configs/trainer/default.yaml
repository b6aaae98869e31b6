# The declared defaults. A file of your own in this group lists only what it changes.
{}
