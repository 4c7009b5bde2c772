"""The native back end: one source, compiled by LLVM for vector lanes or for GPU threads."""
