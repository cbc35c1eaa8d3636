"""Where the work of one call is done. Nothing here knows any statistics."""
