"""One public function a command. Each runs the job, writes its files, and returns the result.

All take `threads`, which defaults to every core that the process may use. Long jobs take
`device` and `scheduler`, as in `running_on`. Those that write take `overwrite`, and where `output`
is optional, None writes nothing.
"""
