"""Software-engineering tasks: a repository in a sandbox, a shell and an editor, and a grade from hidden tests."""

SWE_AGENT_NAME = "verl_ext_swe"
