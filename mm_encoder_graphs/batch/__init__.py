"""The `encode` job.

`inputs` finds the inputs, and `file_job` or `shard_job` sends them through `decoders` and
`pipeline`. `provenance` and `sources` say which results are current. `folder` places them, in a
`local` or a `remote` storage, which `ranks` and other jobs may share.
"""
