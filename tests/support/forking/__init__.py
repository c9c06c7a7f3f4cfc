"""Starts Python programs by forking a server that has imported the large libraries already.

Importing torch takes seconds, and most programs that the tests start then work for a fraction of
one. `client` redirects the starting, `server` forks, `libraries` holds the imports, and
`interpreter` makes a fork into the program. Gatherless itself is never imported ahead, since
the writer looks at its launcher as it is imported.
"""
