# Installs the programs that some tests need. Sourced by .ci/run.
