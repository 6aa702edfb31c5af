"""The `encode` job.

`pipeline` and `decoders` turn any source of bytes into results. `job` applies them to loose files:
`inputs` finds those, `names` and `folder` place their results, and `provenance` says which results
are current. `scratch`, `reports` and `ranks` let several processes share one output folder.
"""
