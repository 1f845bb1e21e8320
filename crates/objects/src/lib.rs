//! Calico's objects as people keep them in files, turned into the keys that Typha would stream.

#![forbid(unsafe_code)]
