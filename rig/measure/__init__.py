"""Takes measurements: the loop, the path of a call, the engines and the meters."""
